"""Opens a checkpoint of any format, which is told from its contents."""

import contextlib
import dataclasses
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint import safetensors_file, sources, torch_file
from float8.checkpoint.formats import comfy, compressed_tensors, fbgemm, fp8, modelopt, native, torchao
from float8.checkpoint.formats.scale_keys import Parts, Stored, pair, refuse_other_schemes, scale_keys
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.model.metadata import CheckpointError, blame, get, read_json, refuse_lfs_pointer
from float8.recipe import FORMATS, Recipe

_BY_QUANT_METHOD = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "mxfp8": fp8.read,
    "fbgemm_fp8": fbgemm.read,
    "modelopt": modelopt.read,
}
_OLD_TORCH_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def load(
    path: str | os.PathLike, device: str | torch.device = "cpu", *, activations: str | None = None
) -> dict[str, Tensor]:
    """Reads a state dict, with its fp8 weights as Float8Tensors. Tied names give the same tensor.

    Args:
        path: a file, a folder, an index, any one shard, or a name on the Hugging Face hub.
        activations: replaces the mode of every fp8 weight. By default it is the checkpoint's, and "auto" where another
            tool's says dynamic.
    """
    is_meta = torch.device(device).type == "meta"
    with open_checkpoint(path, activations) as checkpoint:
        entries, ties = checkpoint.entries, checkpoint.ties
        tensors = {
            name: e.meta() if is_meta else e.read().to(device) for name, e in entries.items() if name not in ties
        }
        return {name: tensors[ties.get(name, name)] for name in entries}


@contextlib.contextmanager
def open_checkpoint(path: str | os.PathLike, activations: str | None = None) -> Iterator[Checkpoint]:
    """Reads names, shapes and recipes. Inside the `with` block, from any thread, `entry.read()` gives a CPU tensor."""
    if activations is not None:
        Recipe(activations=activations)
    source = sources.locate(path)
    stored = Stored()
    if source.folder is not None:
        _read_config(stored, source.folder)
    with contextlib.ExitStack() as stack:
        pickled, ties = _read_files(stored, source, stack)
        checkpoint = _interpret(stored, pickled, ties)
        checkpoint.config, checkpoint.folder = stored.config, source.folder
        for name, entry in checkpoint.entries.items():
            if entry.recipe and activations not in (None, entry.recipe.activations):
                if activations == "static":
                    raise CheckpointError(
                        "activations='static' needs an input scale, and it has none", entry.file, name
                    )
                checkpoint.entries[name] = entry.relabelled(dataclasses.replace(entry.recipe, activations=activations))
        yield checkpoint


def _read_config(stored: Stored, folder: Path) -> None:
    if (file := folder / "config.json").is_file():
        stored.config, stored.config_file = read_json(file), file
        with blame(file):
            for section in (stored.config, get(stored.config, "text_config", dict, {})):
                for key in ("quantization_config", "compression_config"):
                    stored.quantization = stored.quantization or get(section, key, dict, {})
            if "config_groups" in stored.quantization and "quant_algo" not in stored.quantization:
                stored.quantization = {"quant_method": "compressed-tensors"} | stored.quantization
    if not stored.quantization.get("quant_method") and (file := folder / modelopt.SIDE_FILE).is_file():
        with blame(file):
            stored.quantization = get(read_json(file), "quantization", dict) | {"quant_method": "modelopt"}
        stored.config_file = file


def _read_files(stored: Stored, source: sources.Source, stack: contextlib.ExitStack) -> tuple[str | None, dict]:
    """Fills in the tensors and metadata. Returns the format of any pickled fp8 weights, and the ties among pickles."""
    pickled = None
    ties: dict[str, str] = {}
    for path in source.files:
        with blame(path), path.open("rb") as stream:
            refuse_lfs_pointer(start := stream.read(64))
            if start.startswith(b"PK\x03\x04") and start[8:9] != b"{":
                entries, format, own_ties = _read_pickle(path, stack)
                pickled, ties = pickled or format, ties | own_ties
            elif start.startswith(b"\x80") and _OLD_TORCH_MAGIC in start:
                entries = _read_old_pickle(path)
            elif start[8:9] == b"{":
                entries, stored.metadata[path] = safetensors_file.read(path, stack)
            else:
                raise ValueError("the file is truncated" if len(start) < 10 else "neither safetensors nor torch.save's")
        for key, entry in entries.items():
            listed = (source.weight_map or {}).get(key)
            if key in stored.tensors and listed is None:
                raise CheckpointError(f"it is also in {stored.tensors[key].file}", path, key)
            if listed == path or key not in stored.tensors:
                stored.tensors[key] = entry
    for key, path in (source.weight_map or {}).items():
        if key not in stored.tensors:
            raise CheckpointError("the index lists it for this shard, but it is missing", path, key)
    return pickled, ties


def _read_pickle(path: Path, stack: contextlib.ExitStack) -> tuple[dict[str, Entry], str | None, dict[str, str]]:
    file = torch_file.TorchFile(path, stack, {native.REBUILD, *torchao.GLOBALS})
    entries, format, ties = {}, None, {}
    first_names: dict[Any, str] = {}
    for name, node in file.values.items():
        with blame(path, name):
            file.places.clear()
            if node.name == native.REBUILD:
                entry, format = native.pickled_weight(name, node, file), "native (torch.save)"
            elif node.name == torch_file.SUBCLASS:
                entry, format = torchao.pickled_weight(name, node, file), "torchao (torch.save)"
            elif torch_file.is_tensor(node):
                entry = file.tensor(node)
            else:
                continue  # a device, say, among a training run's settings
        entries[name] = entry
        if (first := first_names.setdefault((*file.places, entry.dtype, entry.recipe, entry.transposed), name)) != name:
            ties[name] = first
    return entries, format, ties


def _read_old_pickle(path: Path) -> dict[str, Entry]:
    """From before torch 1.6, and so dense. The format cannot be read piece by piece."""
    try:
        state = torch.load(path, "cpu", weights_only=True)
        return {name: Entry.of(value, path) for name, value in state.items() if isinstance(value, Tensor)}
    except (pickle.UnpicklingError, EOFError, RuntimeError, AttributeError):
        raise ValueError("the file is truncated, or holds more than a state dict of plain tensors") from None


def _interpret(stored: Stored, pickled: str | None, ties: dict[str, str]) -> Checkpoint:
    if native.detects(stored):
        return Checkpoint("native", *native.read(stored))
    with blame(stored.config_file):
        method = get(stored.quantization, "quant_method", str, None)
    tensors = stored.tensors
    bare = [name for name, entry in tensors.items() if entry.dtype in FORMATS]
    if torchao.detects(stored):
        format, entries = "torchao", torchao.read(stored)
    elif comfy.detects(stored):
        format, entries = "comfy", comfy.read(stored)
    elif method in _BY_QUANT_METHOD:
        format, entries = method, _BY_QUANT_METHOD[method](stored)
    elif method not in (None, "float8", "torchao"):
        refuse_other_schemes(tensors)
        key = next((name for name, entry in tensors.items() if entry.dtype.itemsize == 1), None)
        raise CheckpointError(f"quant_method {method!r} is not an fp8 format that is read", stored.config_file, key)
    elif bare and method is not None:
        message = f"the config says {method}, but the file lacks the metadata that describes this weight"
        raise CheckpointError(message, tensors[bare[0]].file, bare[0])
    elif any(any(scale_keys(tensors, name)) for name in bare):
        format, entries = "scaled fp8", pair(stored, _without_config)
    else:
        format, entries = pickled or ("plain cast" if bare else "dense"), pair(stored, Parts.plain_cast)
    untouched = {name for name, entry in entries.items() if entry is tensors.get(name)}
    return Checkpoint(format, entries, {alias: name for alias, name in ties.items() if {alias, name} <= untouched})


def _without_config(parts: Parts) -> Entry:
    return parts.weight(None, "auto" if parts.input_scale is None else "static")
