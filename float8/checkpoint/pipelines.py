"""A diffusers pipeline on disk: model_index.json, and a folder for each component."""

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from float8.checkpoint import atomic
from float8.checkpoint.config import read_config
from float8.checkpoint.file_names import PIPELINE_INDEX, current_folder
from float8.checkpoint.formats import FAMILIES
from float8.checkpoint.hub import HubOptions, PipelineOnHub
from float8.checkpoint.lazy_tensors import Checkpoint
from float8.checkpoint.reading import open_checkpoint
from float8.checkpoint.sources import variant_in
from float8.model.metadata import read_json

_READABLE_METHODS = (None, "float8", *(family.name for family in FAMILIES))


@dataclass
class Pipeline:
    folder: Path
    variant: str | None
    activations: str | None
    mapped: bool
    plain_cast: bool

    @property
    def components(self) -> list[str]:
        """Those that have a folder."""
        index = read_json(self.folder / PIPELINE_INDEX)
        named = {name for name, value in index.items() if isinstance(value, list) and None not in value}
        return sorted(path.name for path in self.folder.iterdir() if path.name in named and path.is_dir())

    @property
    def models(self) -> list[str]:
        """Less those that another library has quantized."""
        configs = {name: read_config(current_folder(self.folder / name)) for name in self.components}
        return [name for name, each in configs.items() if each.fields is not None and each.method in _READABLE_METHODS]

    def open(self, model: str) -> Checkpoint:
        """As in diffusers, a model that lacks the variant has its plain files read."""
        has_variant = self.variant is not None and variant_in(self.folder / model, self.variant)
        options = HubOptions(variant=self.variant if has_variant else None)
        return open_checkpoint(
            self.folder / model, self.activations, options, plain_cast=self.plain_cast, mapped=self.mapped
        )

    def copy_rest(self, destination: str | os.PathLike, written: Collection[str]) -> None:
        """The index comes last, so that a new folder is no pipeline until it is whole."""
        if (destination := Path(destination).expanduser()).resolve() == self.folder.resolve():
            return
        for name in self.components:
            if name not in written:
                with atomic.locked(destination / name), atomic.new_files(destination / name) as staged:
                    hidden = shutil.ignore_patterns(".*")
                    source = current_folder(self.folder / name)
                    shutil.copytree(source, staged, ignore=hidden, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for file in (*self.folder.glob("LICENSE*"), *self.folder.glob("NOTICE*")):
            if file.is_file() and not (destination / file.name).exists():
                shutil.copyfile(file, destination / file.name)
        with atomic.new_file(destination / PIPELINE_INDEX) as staged:
            shutil.copyfile(self.folder / PIPELINE_INDEX, staged)


def open_checkpoint_or_pipeline(
    name: str | os.PathLike, activations: str | None, hub: HubOptions, *, plain_cast: bool = False, mapped: bool = False
) -> Checkpoint | Pipeline:
    if not ((folder := Path(name, hub.subfolder or "").expanduser()) / PIPELINE_INDEX).is_file():
        try:
            return open_checkpoint(name, activations, hub, plain_cast=plain_cast, mapped=mapped)
        except PipelineOnHub:
            import diffusers

            folder = Path(diffusers.DiffusionPipeline.download(name, variant=hub.variant, **hub.for_downloads))
    return Pipeline(folder, hub.variant, activations, mapped, plain_cast)
