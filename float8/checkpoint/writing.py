"""Writes a checkpoint tensor by tensor, as one file or as a folder."""

import collections
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from torch import Tensor, nn

from float8.checkpoint import atomic, safetensors_file
from float8.checkpoint.config_writing import config_beside, config_for, config_of, stem_for
from float8.checkpoint.file_names import INDEX, PICKLE_SUFFIXES, Role, role_of
from float8.checkpoint.formats import FAMILIES
from float8.checkpoint.formats.base import Writer
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.checkpoint.reading import open_checkpoint
from float8.checkpoint.requantizing import fitted
from float8.checkpoint.side_files import copy_side_files
from float8.model.metadata import CheckpointError, some
from float8.recipe import FORMATS

WRITERS = {each.name: each.writer for each in FAMILIES if each.writer}
FILE_SUFFIXES = (".safetensors", ".sft")
MAX_SHARD_SIZE = 5 * 10**9

Progress = Callable[[int, int], None]  # takes the bytes written, and the bytes in all


def writer_for(format: str, checkpoint: Checkpoint, requantize: bool, model: nn.Module | None = None) -> Writer:
    if format not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(map(repr, WRITERS))}, not {format!r}")
    return WRITERS[format](WRITERS[format].arranged(checkpoint, model, requantize))


def write_checkpoint(
    checkpoint: Checkpoint,
    path: str | os.PathLike,
    format: str = "native",
    requantize: bool = False,
    max_shard_size: int = MAX_SHARD_SIZE,
    progress: Progress = lambda done, total: None,
    texts: Mapping[str, dict] = {},
    model: nn.Module | None = None,
) -> int:
    """Holds one tensor at a time. Returns the bytes of tensors written. `texts` are more JSON files for a folder."""
    path, writer = Path(path).expanduser(), writer_for(format, checkpoint, requantize, model)
    checkpoint, is_file = writer.checkpoint, _is_file(path, format, writer)
    if type(max_shard_size) is not int or max_shard_size < 1:
        raise ValueError(f"max_shard_size must be a positive number of bytes, not {max_shard_size!r}")
    ties = checkpoint.ties if writer.keeps_ties else {}
    entries = {
        name: fitted(name, entry, writer, format, requantize)
        for name, entry in checkpoint.entries.items()
        if name not in ties and not _is_tied_head(name, checkpoint, writer)
    }
    layouts = {name: writer.parts(name, entry.meta()) for name, entry in entries.items()}
    _check_keys(layouts, checkpoint.entries)
    for message in writer.warnings(entries):
        warnings.warn(message, stacklevel=3)
    sizes = {name: sum(part.nbytes for part in parts.values()) for name, parts in layouts.items()}
    done, total = 0, sum(sizes.values())
    aliases = collections.defaultdict(list)
    for alias, name in ties.items():
        aliases[name].append(alias)

    def stream(names: list[str]) -> Iterator[tuple[str, Tensor]]:
        nonlocal done
        for name in names:
            yield from writer.parts(name, entries[name].read()).items()
            progress(done := done + sizes[name], total)

    def write_file(file: Path, names: list[str]) -> None:
        own_ties = {alias: name for name in names for alias in aliases[name]}
        metadata = (
            {"format": "pt"} | checkpoint.metadata | writer.metadata({name: entries[name] for name in names}, own_ties)
        )
        layout = {key: part for name in names for key, part in layouts[name].items()}
        safetensors_file.write(file, layout, metadata, stream(names))

    folder = path.parent if is_file else path
    if is_file and not (texts := config_beside(path, writer, entries)):
        with atomic.new_file(path) as staged:
            write_file(staged, list(entries))
            _check_opens(staged, path)
        return total

    if is_file:
        shards = {path.name: list(entries)}
    else:
        config = config_of(checkpoint, folder)
        _check_stem(folder, stem := stem_for(config))
        shards = _shards(stem, sizes, max_shard_size if writer.can_shard else total)
        texts = dict(texts) | config_for(config, writer, entries)
        if len(shards) > 1:
            weight_map = {key: file for file, names in shards.items() for name in names for key in layouts[name]}
            texts[f"{stem}.safetensors{INDEX}"] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    with atomic.locked(folder), atomic.new_files(folder) as staged:
        for file, names in shards.items():
            write_file(staged / file, names)
        for file, value in texts.items():
            (staged / file).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
        if checkpoint.folder is not None and checkpoint.config is not None and not is_file:
            copy_side_files(checkpoint.folder, staged, folder)
        _check_opens(staged, folder)
    return total


def _check_opens(staged: Path, path: Path) -> None:
    """Names alone can mislead a reader, as when a dense tensor is called `weight_scale`."""
    try:
        open_checkpoint(staged)
    except CheckpointError as error:
        raise ValueError(f"it would not open again: {str(error).replace(str(staged), str(path))}") from None


def _is_file(path: Path, format: str, writer: Writer) -> bool:
    if path.is_dir():
        return False
    if path.suffix in FILE_SUFFIXES:
        if writer.needs_config:
            raise ValueError(f"the {format} format needs a config.json, so save it to a folder, not to {path}")
        return True
    if path.exists() or path.suffix in PICKLE_SUFFIXES:
        raise ValueError(f"{path} is neither a folder nor a name that ends in .safetensors")
    return False


def _is_tied_head(name: str, checkpoint: Checkpoint, writer: Writer) -> bool:
    """Other formats store a tied tensor under each name, except where transformers ties it again by itself."""
    ties_again = writer.needs_config and (checkpoint.config or {}).get("tie_word_embeddings", False)
    return bool(ties_again) and name in checkpoint.ties and name.endswith("lm_head.weight")


def _check_keys(layouts: dict[str, dict[str, Tensor]], entries: dict[str, Entry]) -> None:
    """Refuses names that a reader would take for a weight's scales."""
    for name, parts in layouts.items():
        reserved = [key for key in parts if key != name]
        if parts[name].dtype in FORMATS:
            reserved += [f"{name}_scale", f"{name}_input_scale"]
        if clashes := sorted({key for key in reserved if key in entries}):
            advice = "" if entries[name].recipe else "; make a Float8Tensor of them"
            raise ValueError(f"{some(clashes)} cannot be saved beside the fp8 weight {name}{advice}")


def _check_stem(folder: Path, stem: str) -> None:
    entry_points = [file.name for file in folder.glob("*") if role_of(file.name) == Role.ENTRY_POINT]
    if others := [name for name in entry_points if not name.startswith(stem)]:
        raise ValueError(f"{folder} holds another kind of model's {some(others)}; choose another folder")


def _shards(stem: str, sizes: dict[str, int], limit: int) -> dict[str, list[str]]:
    """The names in each file. A weight stays with its scales."""
    groups: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if groups[-1] and used + size > limit:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += size
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {f"{stem}-{i:05}-of-{len(groups):05}.safetensors": names for i, names in enumerate(groups, 1)}
