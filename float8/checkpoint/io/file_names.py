"""Tells from its name what each file in a model's folder is to the checkpoint."""

import enum
import re
from pathlib import Path, PureWindowsPath

from float8.checkpoint.formats import FAMILIES
from float8.metadata import blame, expect, get, read_json

COMMITTED = ".float8-committed"
INDEX = ".index.json"
MODULAR_INDEX = "modular_model_index.json"
PIPELINE_INDICES = ("model_index.json", MODULAR_INDEX)  # a folder may have both
# In order of preference.
ENTRY_POINTS = [
    name + ending
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
    )
    for ending in ("", INDEX)
]
SHARD = re.compile(r"(?P<stem>.+)-\d+-of-0*(?P<count>\d+)(?P<suffix>\.safetensors|\.bin)")
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
GENERATION_CONFIG = "generation_config.json"
OTHER_CONFIGS = {each.config_file for each in FAMILIES if each.config_file}  # which describe the weights


def with_variant(name: str, variant: str | None) -> str:
    """Puts the variant into a file's name, as in model.fp16.safetensors and model.safetensors.index.fp16.json."""
    start, _, suffix = name.rpartition(".")
    return name if variant is None else f"{start}.{variant}.{suffix}"


def is_index(name: str) -> bool:
    return re.search(r"\.index(\.[^.]+)?\.json$", name) is not None


def indices_of(shard: re.Match) -> list[str]:
    """Lists the names that the index of a SHARD may have."""
    stem, dot, variant = shard["stem"].rpartition(".")
    names = [shard["stem"] + shard["suffix"] + INDEX]
    if dot:
        names.append(with_variant(stem + shard["suffix"] + INDEX, variant))
    return names


class Role(enum.IntEnum):
    """Old files go in falling order and new ones come in rising order, so that no program opens a mixture."""

    UNRELATED = 0  # may outlive the checkpoint
    PART = 1
    ENTRY_POINT = 2  # through which readers find the checkpoint


def role_of(name: str) -> Role:
    """Tells what a save makes of a file. Pickled weights count as unrelated, since readers prefer safetensors."""
    if name in PIPELINE_INDICES:
        return Role.ENTRY_POINT
    shard = SHARD.fullmatch(name)
    whole = shard["stem"] + shard["suffix"] if shard else name
    if whole in ENTRY_POINTS and ".safetensors" in whole:
        return Role.PART if shard else Role.ENTRY_POINT
    return Role.PART if name in OTHER_CONFIGS else Role.UNRELATED


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in ENTRY_POINTS)


def holds_own_checkpoint(folder: Path) -> bool:
    """Tells whether the folder's files count, rather than what an unfinished save has committed to it."""
    try:
        committed_at = (folder / COMMITTED).stat().st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return True
    present = [folder / name for name in (*ENTRY_POINTS, *PIPELINE_INDICES) if (folder / name).is_file()]
    return any(role_of(file.name) == Role.ENTRY_POINT or file.stat().st_mtime_ns >= committed_at for file in present)


def current_folder(folder: Path) -> Path:
    return folder if holds_own_checkpoint(folder) else folder / COMMITTED


def pipeline_indices(folder: Path) -> list[Path]:
    return [folder / name for name in PIPELINE_INDICES if (folder / name).is_file()]


def companions(weights: Path) -> list[Path]:
    return [file for each in FAMILIES if (file := each.companion(weights))]


def read_weight_map(index: Path) -> dict[str, Path]:
    """Returns the shard that holds each key."""
    with blame(index):
        names = get(read_json(index), "weight_map", dict)
    files: dict[str, Path] = {}
    for key, name in names.items():
        if not isinstance(name, str) or name not in files:
            with blame(index, key):
                # Only the name is judged. A shard may be a link to elsewhere, as all are in the hub's cache.
                windows = PureWindowsPath(expect(name, str, "the name of its shard"))
                if windows.anchor or ".." in windows.parts or "\0" in name:
                    raise ValueError(f"its shard {name!r} lies outside the checkpoint's folder")
            files[name] = index.parent.joinpath(*windows.parts)
    return {key: files[name] for key, name in names.items()}
