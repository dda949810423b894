"""Finds the files of a checkpoint, given a path or a name on the hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from float8.checkpoint.io.data_file import DataFile
from float8.checkpoint.io.file_names import (
    ENTRY_POINTS,
    INDEX,
    PICKLE_SUFFIXES,
    SHARD,
    companions,
    current_folder,
    has_weights,
    indices_of,
    is_index,
    read_weight_map,
    with_variant,
)
from float8.checkpoint.io.hub import HubOptions, download
from float8.metadata import CheckpointError, some


@dataclass
class Source:
    entry_point: DataFile  # the index, or the only file
    files: list[Path]
    folder: Path | None  # None if the files beside them are not known to be this checkpoint's
    weight_map: dict[str, Path] | None = None


def locate(name: str | os.PathLike, hub: HubOptions) -> Source:
    path = Path(name, hub.subfolder or "").expanduser()
    if hub.revision not in (None, "main") and path.exists():
        raise ValueError(f"{name} is a path on this machine, which has no revision={hub.revision!r}; leave that out")
    if (committed := current_folder(path.parent) / path.name).exists():
        path = committed
    elif not path.exists():
        path = download(name, hub)
    if hub.variant is not None and path.is_file() and not re.search(rf"\.{re.escape(hub.variant)}[.-]", path.name):
        raise ValueError(f"{name} is one file, which is not variant={hub.variant!r}; name its folder instead")
    if path.is_dir():
        path = _entry_point(current_folder(path)) if hub.variant is None else _variant(path, hub.variant)
    if is_index(path.name):
        return _sharded(path)
    if path.name in (*ENTRY_POINTS, *(with_variant(each, hub.variant) for each in ENTRY_POINTS)):
        return Source(DataFile(path), [path], path.parent)
    shard = SHARD.fullmatch(path.name)
    indices = map(path.with_name, indices_of(shard)) if shard else path.parent.glob(f"*{INDEX}")
    for index in indices:
        if index.is_file() and (shard or path.name.encode() in index.read_bytes()):
            source = _sharded(index)
            if path in source.files:
                return source
    if shard and shard["count"] != "1":
        raise CheckpointError(f"this is one of {shard['count']} shards, and no *{INDEX} beside it lists it", path)
    owns_config = (path.parent / "config.json").is_file() and not has_weights(path.parent)
    return Source(DataFile(path), [path], path.parent if owns_config else None)


def variant_in(folder: Path, variant: str) -> Path | None:
    files = (folder / with_variant(name, variant) for name in ENTRY_POINTS)
    return next((file for file in files if file.is_file()), None)


def _variant(folder: Path, variant: str) -> Path:
    if (file := variant_in(folder, variant)) is None:
        raise FileNotFoundError(
            f"{folder} has no variant {variant!r}, such as {with_variant(ENTRY_POINTS[0], variant)}"
        )
    return file


def _entry_point(folder: Path) -> Path:
    for name in (*ENTRY_POINTS, *(f"model{suffix}" for suffix in PICKLE_SUFFIXES)):
        if (folder / name).is_file():
            return folder / name
    for patterns in ([INDEX], [".safetensors"], PICKLE_SUFFIXES):
        found = sorted(path for pattern in patterns for path in folder.glob(f"*{pattern}") if path.is_file())
        secondary = {file for path in found for file in companions(path)}
        found = [path for path in found if not path.name.startswith(".") and path not in secondary]
        found = [path for path in found if SHARD.fullmatch(path.name)][:1] or found
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(f"it holds several checkpoints; name one: {some([p.name for p in found])}", folder)
    if parts := sorted(path.parent.name for path in folder.glob("*/config.json")):
        raise CheckpointError(f"it holds no weights of its own; name one of its folders: {some(parts)}", folder)
    raise FileNotFoundError(f"{folder} holds no safetensors file, index or pickled state dict")


def _sharded(index: Path) -> Source:
    entry_point, weight_map = DataFile(index), read_weight_map(index)
    for key, file in {file: (key, file) for key, file in reversed(weight_map.items())}.values():
        if not file.is_file():
            raise FileNotFoundError(f"{index}: {key}: its shard {file.name} is missing")
    return Source(entry_point, sorted(set(weight_map.values())), index.parent, weight_map)
