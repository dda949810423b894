"""Writes a checkpoint tensor by tensor, as one file or as a folder."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from float8.checkpoint.folder.config_writing import check_neighbours, config_beside, config_for, config_of, stem_for
from float8.checkpoint.folder.destination import RECORD, plan_side_files
from float8.checkpoint.folder.side_files import json_bytes, without_local_paths, write_files
from float8.checkpoint.formats import FAMILIES
from float8.checkpoint.formats.base import Writer
from float8.checkpoint.formats.vllm_rules import SERVERS
from float8.checkpoint.intended_readers import (
    ANOTHER_READER,
    UNCHECKED_READERS,
    check_readers,
    readers_of,
    refuse_wrappers,
)
from float8.checkpoint.io import atomic, safetensors_file
from float8.checkpoint.io.file_names import INDEX, PICKLE_SUFFIXES, Role, role_of
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.checkpoint.reading import open_checkpoint
from float8.checkpoint.requantizing import dequantized, storable_entry
from float8.metadata import CheckpointError, some
from float8.names.language_models import PLAIN_LAYER
from float8.recipe import FORMATS

WRITERS = {each.name: each.writer for each in FAMILIES if each.writer}
FILE_SUFFIXES = (".safetensors", ".sft")
MAX_SHARD_SIZE = 5 * 10**9

Progress = Callable[[int, int], None]  # takes the bytes written, and the bytes in all


class SaveOptions(NamedTuple):
    """Holds the options of `save`, whose docstring describes them."""

    format: str = "native"
    requantize: bool = False
    max_shard_size: int = MAX_SHARD_SIZE
    reader: str | None = None

    @property
    def is_checked(self) -> bool:
        """Tells whether other libraries have to be able to open what is written."""
        return self.reader not in UNCHECKED_READERS


def writer_for(checkpoint: Checkpoint, options: SaveOptions, model: nn.Module | None = None) -> Writer:
    if options.format not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(map(repr, WRITERS))}, not {options.format!r}")
    if type(options.max_shard_size) is not int or options.max_shard_size < 1:
        raise ValueError(f"max_shard_size must be a positive number of bytes, not {options.max_shard_size!r}")
    if options.is_checked and options.format != "native":
        refuse_wrappers(checkpoint.entries, ANOTHER_READER)
    writer = WRITERS[options.format]
    return writer(writer.arranged(checkpoint, model, options.requantize, options.is_checked))


def has_to_be_dense(name: str, writer: Writer, options: SaveOptions) -> bool:
    """Tells whether vLLM needs this layer dense. Such layers are small, so they are widened rather than refused."""
    return "vllm" in readers_of(options.format, writer, options.reader) and bool(PLAIN_LAYER.fullmatch(name))


def entries_to_store(writer: Writer, options: SaveOptions) -> dict[str, Entry]:
    """Returns the entries to write. It raises if the format cannot hold them, or its readers would not take them."""
    checkpoint, entries = writer.checkpoint, {}
    for name, entry in checkpoint.entries.items():
        if (writer.keeps_ties and name in checkpoint.ties) or _is_tied_head(name, checkpoint, writer):
            continue
        if entry.recipe and has_to_be_dense(name, writer, options):
            entry = dequantized(entry)
        entries[name] = storable_entry(name, entry, writer, options.format, options.requantize)
    check_readers(readers_of(options.format, writer, options.reader), writer, entries)
    return entries


class _Weights:
    """Writes a checkpoint's entries to safetensors files, and holds one tensor at a time."""

    def __init__(self, writer: Writer, options: SaveOptions, progress: Progress) -> None:
        self.writer, self.progress = writer, progress
        self.entries = entries_to_store(writer, options)
        self.layouts = {name: writer.parts(name, entry.meta()) for name, entry in self.entries.items()}
        _check_keys(self.layouts, writer.checkpoint.entries)
        self.sizes = {name: sum(part.nbytes for part in parts.values()) for name, parts in self.layouts.items()}
        self.bytes_written, self.total_bytes = 0, sum(self.sizes.values())

    def write(self, file: Path, names: list[str]) -> None:
        checkpoint, aliases = self.writer.checkpoint, collections.defaultdict(list)
        for alias, name in checkpoint.ties.items() if self.writer.keeps_ties else ():
            aliases[name].append(alias)
        ties = {alias: name for name in names for alias in aliases[name]}
        own_metadata = self.writer.metadata({name: self.entries[name] for name in names}, ties)
        layout = {key: part for name in names for key, part in self.layouts[name].items()}
        safetensors_file.write(file, layout, {"format": "pt"} | checkpoint.metadata | own_metadata, self._parts(names))

    def _parts(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            yield from self.writer.parts(name, self.entries[name].read()).items()
            self.bytes_written += self.sizes[name]
            self.progress(self.bytes_written, self.total_bytes)


def write_checkpoint(
    checkpoint: Checkpoint,
    path: str | os.PathLike,
    options: SaveOptions,
    progress: Progress = lambda done, total: None,
    json_files: Mapping[str, dict] = {},
    model: nn.Module | None = None,
) -> int:
    """Writes the checkpoint, with `json_files` if it becomes a folder, and returns the size of its tensors in bytes."""
    path, writer = Path(path).expanduser(), writer_for(checkpoint, options, model)
    is_file = _is_file(path, options.format, writer)
    weights = _Weights(writer, options, progress)
    if not is_file:
        with atomic.locked(path):
            _write_folder(weights, path, options, json_files, is_in_memory=model is not None)
    else:
        # Other files are nothing to the folder's checkpoint, so many can be saved side by side.
        with atomic.locked(path.parent) if role_of(path.name) != Role.UNRELATED else contextlib.nullcontext():
            _write_file(weights, path, options)
    return weights.total_bytes


def _write_file(weights: _Weights, path: Path, options: SaveOptions) -> None:
    if config := config_beside(path, weights.writer, weights.entries, options.is_checked):
        _check_config(weights, path.parent, config, options)
        _publish(weights, path.parent, {path.name: list(weights.entries)}, _encoded({"config.json": config}), [])
    else:
        with atomic.new_file(path) as staged:
            weights.write(staged, list(weights.entries))
            _check_opens(staged, path)


def _write_folder(
    weights: _Weights, folder: Path, options: SaveOptions, json_files: Mapping[str, dict], is_in_memory: bool
) -> None:
    writer, checkpoint = weights.writer, weights.writer.checkpoint
    config = config_of(checkpoint, folder)
    _check_stem(folder, stem := stem_for(config))
    json_files = dict(json_files)
    if config is not None or writer.needs_config:
        json_files["config.json"] = config_for(config or {}, writer, weights.entries)
        json_files["config.json"].pop(RECORD, None)
        _check_config(weights, folder, json_files["config.json"], options)
    side_files = plan_side_files(checkpoint, folder, is_in_memory)
    if side_files.record and "config.json" in json_files:
        json_files["config.json"][RECORD] = side_files.record

    shards = _shards(stem, weights.sizes, options.max_shard_size if writer.can_shard else weights.total_bytes)
    if len(shards) > 1:
        weight_map = {key: file for file, names in shards.items() for name in names for key in weights.layouts[name]}
        metadata = {"total_size": weights.total_bytes}
        json_files[f"{stem}.safetensors{INDEX}"] = {"metadata": metadata, "weight_map": weight_map}
    elif SERVERS.keys() & readers_of(options.format, writer, options.reader):
        _refuse_other_weights(folder)
    _publish(weights, folder, shards, side_files.new | _encoded(json_files), side_files.obsolete)


def _encoded(json_files: Mapping[str, dict]) -> dict[str, bytes]:
    return {name: json_bytes(without_local_paths(value)) for name, value in json_files.items()}


def _publish(
    weights: _Weights, folder: Path, shards: dict[str, list[str]], files: dict[str, bytes], obsolete: list[str]
) -> None:
    with atomic.new_files(folder, obsolete) as staged:
        for file, names in shards.items():
            weights.write(staged / file, names)
        write_files(staged, files)
        _check_opens(staged, folder)


def _check_config(weights: _Weights, folder: Path, config: dict, options: SaveOptions) -> None:
    """Refuses weights that would not open as the plain model that the config.json beside them describes."""
    if not options.is_checked or config.keys().isdisjoint(("model_type", "_class_name")):
        return
    refuse_wrappers(weights.entries, ANOTHER_READER)
    check_neighbours(folder, config)
    source = weights.writer.checkpoint.folder
    if weights.writer.checkpoint.format != "memory" and source and (source / "adapter_config.json").is_file():
        raise ValueError(
            f"{source} also holds an adapter, which would be left behind. Merge it, or move it. {ANOTHER_READER}"
        )


def _refuse_other_weights(folder: Path) -> None:
    """Refuses other safetensors files, since without an index servers load them all, one over the other."""
    if others := sorted(file.name for file in folder.glob("*.safetensors") if role_of(file.name) == Role.UNRELATED):
        raise ValueError(
            f"servers would also load {some(others)} in {folder}. Save to another folder. {ANOTHER_READER}"
        )


def _check_opens(staged: Path, path: Path) -> None:
    """Opens what was written, since names alone can mislead a reader, as a dense tensor called `weight_scale` does."""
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
    """Tells whether transformers ties this head again by itself, so that it need not be stored twice."""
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
    if others := [name for name in entry_points if not name.startswith(f"{stem}.")]:
        raise ValueError(f"{folder} holds another kind of model's {some(others)}; choose another folder")


def _shards(stem: str, sizes: dict[str, int], limit: int) -> dict[str, list[str]]:
    """Shares the names out among files. A weight stays with its scales."""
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
