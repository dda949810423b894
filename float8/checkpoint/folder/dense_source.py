"""Keeps a save from replacing the dense weights that fp8 ones were made from, which may be the only copy."""

import math
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from float8.checkpoint.folder.origin import origin_of
from float8.checkpoint.io.file_names import COMMITTED, ENTRY_POINTS, Role, has_weights, role_of
from float8.checkpoint.lazy_tensors import Checkpoint
from float8.checkpoint.reading import open_checkpoint
from float8.tensor import Float8Tensor

_NOTED_SOURCES: weakref.WeakKeyDictionary[nn.Module, set[Path]] = weakref.WeakKeyDictionary()


def paths_of(checkpoint: Checkpoint) -> set[Path]:
    """Returns the checkpoint's files and its folder, also where they will lie once a killed save is finished."""
    places = {checkpoint.folder, *(entry.file for entry in checkpoint.entries.values())}
    paths = {Path(place).absolute() for place in places if place}
    return paths | {Path(*(part for part in path.parts if part != COMMITTED)) for path in paths}


def overwrites(out: Path, sources: Iterable[Path]) -> bool:
    """Tells whether a save to `out` would replace one of the sources, under its own name or through a link."""
    replaced = [out, *(path for path in out.glob("*") if role_of(path.name) != Role.UNRELATED)]
    return any(old.samefile(source) for source in filter(Path.exists, sources) for old in filter(Path.exists, replaced))


def note_source(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Remembers what a model was filled from, since only some libraries record that, and only a folder."""
    _NOTED_SOURCES.setdefault(model, set()).update(paths_of(checkpoint))


def protect_dense_source(model: nn.Module, out: Path) -> None:
    fp8_count = sum(each.numel() for each in model.parameters() if isinstance(each, Float8Tensor))
    if not (fp8_count and out.exists() and overwrites(out, [*_NOTED_SOURCES.get(model, ()), *_named_sources(model)])):
        return
    try:
        entries = open_checkpoint(out, plain_cast=True).entries.values()
    except (ValueError, OSError):  # What the model came from is no longer there.
        return
    if sum(math.prod(entry.shape) for entry in entries if entry.recipe) < fp8_count:
        raise ValueError(
            f"{out} holds the dense weights that the model came from, which could not be got back. "
            "Save to another path, or pass overwrite_source=True"
        )


def _named_sources(model: Any) -> list[Path]:
    """Returns the paths that transformers or diffusers may have loaded the model from."""
    name = getattr(model, "name_or_path", None) or getattr(getattr(model, "config", None), "_name_or_path", None)
    folders = [origin] if (origin := origin_of(model)) else []
    if name and (named := Path(name)).is_dir():
        # Of a model that came from a subfolder, the libraries record only the parent.
        folders += [named] if has_weights(named) else named.glob("*")
    return [*folders, *(folder / file for folder in folders for file in ENTRY_POINTS)]
