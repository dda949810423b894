"""Finds the folder that a model was loaded from, where a save gets its tokenizer."""

import sys
from pathlib import Path
from typing import Any

import torch

from float8._compat._transformers import COMMIT
from float8.checkpoint.folder.side_files import CARD_OR_LICENCE, side_files_in
from float8.checkpoint.io.hub import cached_folder
from float8.checkpoint.reading import open_checkpoint
from float8.tensor import Float8Tensor


def origin_of(model: Any) -> Path | None:
    """Returns the folder that the model came from, or None if there is none or it cannot be found.

    transformers records neither a revision nor a subfolder. Where those have different tokenizers, the weights tell.
    """
    if not isinstance(name := getattr(model, "name_or_path", None), str) or not name:
        return None
    if (known := getattr(getattr(model, "hf_quantizer", None), "source_folder", None)) and known.is_dir():
        return known
    if not (revisions := _revisions(name, getattr(getattr(model, "config", None), COMMIT, None))):
        return None
    subfolders = sorted(file.parent for each in revisions for file in each.glob("*/tokenizer_config.json"))
    main, *others = candidates = [*revisions, *subfolders]
    main_files = _model_files(main) if others else {}
    if not (rivals := {each for each in others if not _model_files(each).items() <= main_files.items()}):
        return main
    likeliest = main if rivals.isdisjoint(revisions) else None
    return next((each for each in candidates if _has_weights_of(model, each)), likeliest)


def _revisions(name: str, commit: str | None) -> list[Path]:
    """Returns the local folder of that name, or else the snapshots in the hub's cache, with the likeliest first."""
    if Path(name).is_dir():
        return [Path(name)]
    if "huggingface_hub" not in sys.modules or (main := cached_folder(name, commit)) is None:
        return []
    others = () if commit else main.parent.glob("*/config.json")
    return [main, *sorted(file.parent for file in others if file.parent != main)]


def _model_files(folder: Path) -> dict[str, bytes]:
    names = [name for name in side_files_in(folder, None) if not CARD_OR_LICENCE.fullmatch(name)]
    return {name: (folder / name).read_bytes() for name in names}


def _has_weights_of(model: Any, folder: Path) -> bool:
    """Tells whether the folder has the model's first dense matrix, which is usually the embedding."""
    try:
        entries = open_checkpoint(folder).entries
    except (ValueError, OSError):  # It has no weights, or only some were ever downloaded.
        return False
    for name, own in model.named_parameters():
        if name in entries and own.ndim == 2 and not own.is_meta and not isinstance(own, Float8Tensor):
            return torch.equal(entries[name].read().to(own.dtype), own.detach().cpu())
    return False
