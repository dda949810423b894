"""The folder that a model was loaded from, where a save finds its tokenizer, and whose dense weights it spares."""

import math
import sys
from pathlib import Path
from typing import Any

import torch

from float8._compat._transformers import COMMIT
from float8.checkpoint.folder.side_files import CARD_OR_LICENCE, side_files_in
from float8.checkpoint.io.file_names import ENTRY_POINTS
from float8.checkpoint.io.hub import cached_folder
from float8.checkpoint.reading import open_checkpoint
from float8.tensor import Float8Tensor


def origin_of(model: Any) -> Path | None:
    """Returns None if the model came from no folder, or if that cannot be found."""
    if not isinstance(name := getattr(model, "name_or_path", None), str) or not name:
        return None
    for folder in (getattr(getattr(model, "hf_quantizer", None), "source_folder", None), Path(name)):
        if folder is not None and folder.is_dir():
            return folder
    commit = getattr(getattr(model, "config", None), COMMIT, None)
    snapshot = cached_folder(name, commit) if "huggingface_hub" in sys.modules else None
    return snapshot if snapshot is None or commit else _revision_of(model, snapshot)


def protect_dense_source(model: Any, folder: Path) -> None:
    """Refuses to replace the weights that the model was quantized from."""
    fp8_count = sum(each.numel() for each in model.parameters() if isinstance(each, Float8Tensor))
    name = getattr(model, "name_or_path", None) or getattr(getattr(model, "config", None), "_name_or_path", None)
    if not (fp8_count and name and Path(name).is_dir() and any((folder / file).exists() for file in ENTRY_POINTS)):
        return
    # Of a model that came from a subfolder, the libraries record only the parent.
    has_own_weights = any(Path(name, file).exists() for file in ENTRY_POINTS)
    if folder.samefile(name) or (not has_own_weights and (folder / "..").samefile(name)):
        entries = open_checkpoint(folder, plain_cast=True).entries.values()
        if sum(math.prod(entry.shape) for entry in entries if entry.recipe) < fp8_count:
            raise ValueError(
                f"{folder} holds the dense weights that the model came from, which could not be got back. "
                "Save to another folder, or pass overwrite_source=True"
            )


def _revision_of(model: Any, main: Path) -> Path | None:
    """transformers records no revision. If those in the cache have different tokenizers, the weights have to tell."""
    snapshots = [main, *sorted(file.parent for file in main.parent.glob("*/config.json") if file.parent != main)]
    files = _model_files(main)
    if all(_model_files(snapshot).items() <= files.items() for snapshot in snapshots[1:]):
        return main
    return next((snapshot for snapshot in snapshots if _has_weights_of(model, snapshot)), None)


def _model_files(folder: Path) -> dict[str, bytes]:
    names = [name for name in side_files_in(folder, None) if not CARD_OR_LICENCE.fullmatch(name)]
    return {name: (folder / name).read_bytes() for name in names}


def _has_weights_of(model: Any, folder: Path) -> bool:
    """Compares the first matrix that is still dense, which is usually the embedding."""
    try:
        entries = open_checkpoint(folder).entries
    except (ValueError, OSError):  # only some of this revision's files were ever downloaded
        return False
    for name, own in model.named_parameters():
        if name in entries and own.ndim == 2 and not own.is_meta and not isinstance(own, Float8Tensor):
            return torch.equal(entries[name].read().to(own.dtype), own.detach().cpu())
    return False
