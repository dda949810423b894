"""From a path or a hub name to the files of a checkpoint."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from float8.checkpoint.data_file import DataFile
from float8.checkpoint.file_names import (
    ENTRY_POINTS,
    INDEX,
    PICKLE_SUFFIXES,
    SHARD,
    SIDE_FILES,
    SIDE_FOLDERS,
    companions,
    current_folder,
)
from float8.model.metadata import CheckpointError, blame, expect, get, read_json, some

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<inside>(/\w[\w.-]*)*)", re.ASCII)


@dataclass
class Source:
    entry_point: DataFile  # the index, or the only file
    files: list[Path]
    folder: Path | None  # None if the files beside them are not known to be this checkpoint's
    weight_map: dict[str, Path] | None = None


def locate(name: str | os.PathLike) -> Source:
    path = Path(name).expanduser()
    if (committed := current_folder(path.parent) / path.name).exists():
        path = committed
    elif not path.exists():
        path = _download(name)
    if path.is_dir():
        path = _entry_point(current_folder(path))
    if path.name.endswith(INDEX):
        return _sharded(path)
    if path.name in ENTRY_POINTS:
        return Source(DataFile(path), [path], path.parent)
    shard = SHARD.fullmatch(path.name)
    indices = [path.with_name(shard["stem"] + shard["suffix"] + INDEX)] if shard else path.parent.glob(f"*{INDEX}")
    for index in indices:
        if index.is_file() and (shard or path.name.encode() in index.read_bytes()):
            source = _sharded(index)
            if path in source.files:
                return source
    if shard and shard["count"] != "1":
        raise CheckpointError(f"this is one of {shard['count']} shards, and no *{INDEX} beside it lists it", path)
    has_own_weights = any((path.parent / name).exists() for name in ENTRY_POINTS)
    owns_config = (path.parent / "config.json").is_file() and not has_own_weights
    return Source(DataFile(path), [path], path.parent if owns_config else None)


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
    entry_point, weight_map = DataFile(index), _weight_map(index)
    for key, file in {file: (key, file) for key, file in reversed(weight_map.items())}.values():
        if not file.is_file():
            raise FileNotFoundError(f"{index}: {key}: its shard {file.name} is missing")
    return Source(entry_point, sorted(set(weight_map.values())), index.parent, weight_map)


def _weight_map(index: Path) -> dict[str, Path]:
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


def _download(name: str | os.PathLike) -> Path:
    """`owner/model`, perhaps followed by a folder or a file in it. Only one set of weights is fetched."""
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    owner, _, model = match["repository"].partition("/") if match else ("", "", "")
    if not match or Path(owner).exists() or model.endswith((".safetensors", ".json", *PICKLE_SUFFIXES)):
        raise FileNotFoundError(f"{name} does not exist")
    try:
        import huggingface_hub
    except ImportError:
        message = f"{name} does not exist. To fetch it from the hub, run: pip install 'float8[hub]'"
        raise FileNotFoundError(message) from None

    inside = PurePosixPath(match["inside"].lstrip("/"))
    is_file = inside.suffix in (".safetensors", ".json", *PICKLE_SUFFIXES)
    subfolder = inside.parent if is_file else inside

    def fetch(*patterns: str) -> Path:
        allowed = [str(subfolder / pattern) for pattern in patterns]
        try:
            return Path(huggingface_hub.snapshot_download(match["repository"], allow_patterns=allowed), subfolder)
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise FileNotFoundError(f"{name} is not a path, and the hub did not supply it: {reason}") from None

    folder = fetch(*SIDE_FILES, *SIDE_FOLDERS)
    names = [inside.name] if is_file else ENTRY_POINTS
    if shard := SHARD.fullmatch(inside.name):
        names = [shard["stem"] + shard["suffix"] + INDEX]
    # What is there already comes first among safetensors, which spares a request.
    for each in sorted(names, key=lambda each: (".bin" in each, not (folder / each).exists())):
        if not each.endswith(INDEX):
            folder = fetch(each, *map(str, companions(Path(each))))
        elif (folder / each).exists():
            shards = {file.relative_to(folder).as_posix() for file in _weight_map(folder / each).values()}
            folder = fetch(*map(glob.escape, shards))
        if (folder / each).exists():
            return folder / each
    raise FileNotFoundError(f"{name} has no {names[0]} on the hub; add the path of a folder or file in it to its name")
