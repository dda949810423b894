"""Opens a checkpoint of any format, which is told from its contents."""

import dataclasses
import os
from typing import Any, BinaryIO

import torch
from torch import Tensor

from float8.checkpoint.folder.config import read_config
from float8.checkpoint.formats import FAMILIES
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.io import safetensors_file, sources, torch_file
from float8.checkpoint.io.data_file import DataFile
from float8.checkpoint.io.hub import HubOptions
from float8.checkpoint.io.torch_containers import container_of
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.metadata import CheckpointError, blame, refuse_lfs_pointer
from float8.recipe import Recipe

_BY_PICKLE_FUNCTION = {each.pickle_function: each for each in FAMILIES if each.pickle_function}


def load(
    path: str | os.PathLike,
    device: str | torch.device = "cpu",
    *,
    activations: str | None = None,
    plain_cast: bool = False,
    mmap: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
) -> dict[str, Tensor]:
    """Reads a state dict, with its fp8 weights as Float8Tensors. Tied names give the same tensor.

    Args:
        path: a file, a folder, an index, any one shard, or a name on the Hugging Face hub.
        activations: replaces the mode of every fp8 weight. By default it is the checkpoint's, and "auto" where another
            tool's says dynamic.
        plain_cast: says that fp8 weights without scales were never scaled. Otherwise those that fill the format's
            range are refused, since their scales are likely lost.
        mmap: lets the files back the CPU tensors, which then take no memory of their own. They change if a file is
            overwritten in place.
        revision, token, cache_dir, local_files_only: for a name on the hub, as in huggingface_hub.
        subfolder: the checkpoint's folder inside `path`.
    """
    hub = HubOptions(revision, token, cache_dir, local_files_only, subfolder)
    is_meta = torch.device(device).type == "meta"
    checkpoint = open_checkpoint(path, activations, hub, plain_cast=plain_cast, mapped=mmap)
    stored = {name: entry for name, entry in checkpoint.entries.items() if name not in checkpoint.ties}
    tensors = {name: entry.meta() if is_meta else entry.read().to(device) for name, entry in stored.items()}
    return {name: tensors[checkpoint.holder_of(name)] for name in checkpoint.entries}


def open_checkpoint(
    path: str | os.PathLike,
    activations: str | None = None,
    hub: HubOptions | None = None,
    *,
    plain_cast: bool = False,
    mapped: bool = False,
) -> Checkpoint:
    """Reads names, shapes and recipes. From any thread, `entry.read()` then gives a CPU tensor."""
    if activations is not None:
        Recipe(activations=activations)
    source = sources.locate(path, hub or HubOptions())
    raw = RawCheckpoint(source.files, source.folder, read_config(source.folder), is_plain_cast=plain_cast)
    pickled = _read_files(raw, source, mapped)
    family = next(f for f in FAMILIES if (f.detect(raw) if f.detect else f.name == raw.config.method))
    entries = family.read(raw)
    # A save takes the entry point away first and brings it back last, so all that was read belongs together.
    source.entry_point.check_unchanged()
    untouched = {name for name, entry in entries.items() if entry is raw.tensors.get(name)}
    checkpoint = Checkpoint(
        f"{pickled.name} (torch.save)" if pickled else family.name,
        entries,
        ties={alias: name for alias, name in raw.ties.items() if {alias, name} <= untouched},
        config=raw.config.fields,
        folder=source.folder,
        records_transposition=(pickled or family).records_transposition,
        metadata=_other_metadata(raw),
        quantization=raw.config.quantization,
    )
    for name, entry in checkpoint.entries.items():
        if entry.recipe and activations not in (None, entry.recipe.activations):
            if activations == "static":
                message = "activations='static' needs an input scale, and it has none"
                raise CheckpointError(message, entry.file, name)
            checkpoint.entries[name] = entry.relabelled(dataclasses.replace(entry.recipe, activations=activations))
    return checkpoint


def _other_metadata(raw: RawCheckpoint) -> dict[str, str]:
    """Returns what the headers say besides how the tensors are stored, less a hash that would no longer be true."""
    own = {"format", "modelspec.hash_sha256", *raw.claimed_metadata}
    items = (item for _, metadata in raw.distinct_metadata() for item in metadata.items())
    return {key: text for key, text in items if key not in own}


def _read_files(raw: RawCheckpoint, source: sources.Source, mapped: bool) -> Format | None:
    """Fills in the tensors, metadata and ties. Returns the family of any pickled fp8 weights."""
    pickled = None
    for path in source.files:
        with blame(path), (file := DataFile(path)).open() as stream:
            refuse_lfs_pointer(start := stream.read(64))
            if container_of(start):
                entries, family = _read_pickle(file, stream, raw.ties)
                pickled = pickled or family
            elif start[8:9] == b"{":
                entries, raw.metadata[path] = safetensors_file.read(file)
            else:
                raise ValueError("the file is truncated" if len(start) < 10 else "neither safetensors nor torch.save's")
            if mapped:
                file.map()
        for key, entry in entries.items():
            listed = (source.weight_map or {}).get(key)
            if key in raw.tensors and listed is None:
                raise CheckpointError(f"it is also in {raw.tensors[key].file}", path, key)
            if listed == path or key not in raw.tensors:
                raw.tensors[key] = entry
    for key, path in (source.weight_map or {}).items():
        if key not in raw.tensors:
            raise CheckpointError("the index lists it for this shard, but it is missing", path, key)
    return pickled


def _read_pickle(data: DataFile, stream: BinaryIO, ties: dict) -> tuple[dict[str, Entry], Format | None]:
    known = [*_BY_PICKLE_FUNCTION, *(name for each in FAMILIES for name in each.pickle_globals)]
    file, entries, found = torch_file.TorchFile(data, stream, known), {}, None
    first_names: dict[Any, str] = {}
    for name, value in file.values.items():
        with blame(file.path, name):
            file.places.clear()
            value = torch_file.unwrapped(value)
            if (family := _BY_PICKLE_FUNCTION.get(value.name)) and family.unpickle:
                entry, found = family.unpickle(name, value, file), family
            elif torch_file.is_tensor(value):
                entry = file.tensor(value)
            else:
                continue  # a device, say, among a training run's settings
        entries[name] = entry
        if (first := first_names.setdefault((*file.places, entry.dtype, entry.recipe, entry.transposed), name)) != name:
            ties[name] = first
    file.check_tensors()
    return entries, found
