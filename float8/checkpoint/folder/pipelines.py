"""Reads and writes a diffusers pipeline's folder, which has an index and a subfolder for each component."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from float8._compat._diffusers import is_controlnet_list
from float8.checkpoint.folder.config import read_config
from float8.checkpoint.folder.side_files import (
    CARD_OR_LICENCE,
    checked_source,
    contents_to_save,
    json_bytes,
    read_side_files,
    side_files_in,
    write_files,
)
from float8.checkpoint.formats import FAMILIES
from float8.checkpoint.io import atomic
from float8.checkpoint.io.data_file import DataFile
from float8.checkpoint.io.file_names import ENTRY_POINTS, OTHER_CONFIGS, current_folder, pipeline_indices
from float8.checkpoint.io.hub import HubOptions, PipelineOnHub, download_pipeline
from float8.checkpoint.io.sources import variant_in
from float8.checkpoint.lazy_tensors import Checkpoint
from float8.checkpoint.reading import open_checkpoint
from float8.metadata import read_json, some

_READABLE_METHODS = (None, "float8", *(family.name for family in FAMILIES))
_WEIGHTS = re.compile(
    r"((diffusion_)?pytorch_)?model([.-][\w.-]+)?\.(safetensors|bin|flashpack|onnx|onnx_data)(\.index(\.\w+)?\.json)?"
    r"|weights\.pb"
)
# In the index, this says that the models ran together in the dtypes that they are stored in.
KEEPS_DTYPES = "_float8_keeps_dtypes"


@dataclass
class Pipeline:
    folder: Path
    variant: str | None
    activations: str | None
    mapped: bool
    plain_cast: bool
    index_path: Path = field(init=False)
    _index_file: DataFile = field(init=False)

    def __post_init__(self) -> None:
        self.index_path = pipeline_indices(self.folder)[0]
        self._index_file = DataFile(self.index_path)

    def check_unchanged(self) -> None:
        """Raises if a save has replaced the index, since what was read might then not belong together."""
        self._index_file.check_unchanged()

    @property
    def index(self) -> dict:
        return read_json(self.index_path)

    @property
    def components(self) -> list[str]:
        """Lists the components that have a folder."""
        named = {name for name, value in self.index.items() if _is_in_own_folder(name, value)}
        if self.has_controlnet_list:
            named |= {path.name for path in self.folder.glob("controlnet_[0-9]*")}
        return sorted(path.name for path in self.folder.iterdir() if path.name in named and path.is_dir())

    @property
    def has_controlnet_list(self) -> bool:
        return is_controlnet_list(str(self.index.get("controlnet")))

    @property
    def models(self) -> list[str]:
        """Lists the models, except those that another library quantized and a list of ControlNets."""
        names = [name for name in self.components if not (name.startswith("controlnet") and self.has_controlnet_list)]
        configs = {name: read_config(current_folder(self.folder / name)) for name in names}
        return [name for name, each in configs.items() if each.fields is not None and each.method in _READABLE_METHODS]

    def has_variant(self, component: str) -> bool:
        return self.variant is not None and variant_in(self.folder / component, self.variant) is not None

    def open(self, model: str) -> Checkpoint:
        """Opens one model. If it lacks the variant, its plain files are read, as in diffusers."""
        options = HubOptions(variant=self.variant if self.has_variant(model) else None)
        return open_checkpoint(
            self.folder / model, self.activations, options, plain_cast=self.plain_cast, mapped=self.mapped
        )

    def copy_rest(self, staged: Path, written: Collection[str], keeps_dtypes: bool) -> None:
        """Copies the components that were not `written`, the code that the index names, the licence and the card."""
        index = self.index
        for name in self.components:
            source = current_folder(self.folder / name)
            files = side_files_in(source, read_config(source).fields, _module_of(index.get(name)))
            if name not in written:
                files += [file for file in ("config.json", *OTHER_CONFIGS) if (source / file).is_file()]
                (staged / name).mkdir()
                for file in filter(_WEIGHTS.fullmatch, os.listdir(source)):
                    shutil.copyfile(checked_source(source, file), staged / name / file)
            write_files(staged / name, read_side_files(source, files))
        files = side_files_in(self.folder, None, _module_of(index.get("_class_name")))
        files += [file.name for file in pipeline_indices(self.folder)]
        write_files(staged, read_side_files(self.folder, files))
        for path in () if keeps_dtypes else pipeline_indices(staged):
            path.write_bytes(json_bytes({key: value for key, value in read_json(path).items() if key != KEEPS_DTYPES}))
        self.check_unchanged()


def _is_in_own_folder(name: str, index_value: object) -> bool:
    if location := _location_in(index_value):
        return location.get("subfolder") == name
    return isinstance(index_value, list) and None not in index_value


def _location_in(index_value: object) -> dict:
    """Returns where a component is loaded from, which a modular index gives as [library, class, location]."""
    is_modular = isinstance(index_value, list) and len(index_value) == 3 and isinstance(index_value[2], dict)
    return index_value[2] if is_modular else {}  # type: ignore[index]


def _relocated(index: dict, staged: Path) -> dict:
    """Points a modular index at the saved components, so that it tells no local path and leads to no dense weights."""
    for name, value in index.items():
        location = _location_in(value)
        is_saved = bool(location) and (staged / name).is_dir()
        for key in location.keys() & {"pretrained_model_name_or_path", "repo"}:
            if is_saved or os.path.exists(str(location[key])):
                location[key] = None
        if is_saved:
            location |= {"subfolder": name, "revision": None}
            if not any((staged / name).glob(f"*.{location.get('variant')}[.-]*")):
                location["variant"] = None
    return index


def _module_of(index_value: object) -> list[str]:
    """Returns the library of an index's [library, class], which may be a file that came with the pipeline."""
    return [str(index_value[0])] if isinstance(index_value, list) and index_value else []


@contextlib.contextmanager
def new_pipeline(folder: Path) -> Iterator[Path]:
    """Gives a folder to write a pipeline to, which then replaces the one in `folder` as a whole."""
    with atomic.locked(folder):
        if weights := [name for name in ENTRY_POINTS if (folder / name).exists()]:
            raise ValueError(f"{folder} holds one model's {some(weights)}, not a pipeline; choose another folder")
        obsolete: list[str] = []
        with atomic.new_files(folder, obsolete) as staged:
            yield staged
            for file in pipeline_indices(staged):
                file.write_bytes(json_bytes(_relocated(read_json(file), staged)))
            for file in [*staged.glob("*/*config.json"), *pipeline_indices(staged)]:
                file.write_bytes(contents_to_save(file))
            for file in [*staged.glob("*"), *staged.glob("*/*")]:  # the folder's own card and licence stay
                if CARD_OR_LICENCE.fullmatch(file.name) and (folder / file.relative_to(staged)).exists():
                    file.unlink()
            for name in (path.name for path in staged.iterdir() if path.is_dir()):
                old = side_files_in(folder / name, None)
                obsolete += [f"{name}/{file}" for file in old if not CARD_OR_LICENCE.fullmatch(file)]


def open_checkpoint_or_pipeline(
    name: str | os.PathLike, activations: str | None, hub: HubOptions, *, plain_cast: bool = False, mapped: bool = False
) -> Checkpoint | Pipeline:
    folder = current_folder(Path(name, hub.subfolder or "").expanduser())
    if not pipeline_indices(folder):
        try:
            return open_checkpoint(name, activations, hub, plain_cast=plain_cast, mapped=mapped)
        except PipelineOnHub:
            folder = download_pipeline(str(name), hub)
    return Pipeline(folder, hub.variant, activations, mapped, plain_cast)
