"""Implements `load_`, which reads and checks everything before it changes the model."""

import collections
import os
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from float8._compat._accelerate import offload_hook
from float8._compat._torch import own_buffers, own_parameters, unwrap_compiled
from float8._compat._transformers import IGNORED_KEYS
from float8.checkpoint.buffers import computed_buffers
from float8.checkpoint.folder.dense_source import note_source
from float8.checkpoint.formats.scale_keys import is_cache_scale
from float8.checkpoint.io.hub import HubOptions
from float8.checkpoint.layouts import in_model_layout
from float8.checkpoint.lazy_tensors import Checkpoint, Entry, stored_the_other_way
from float8.checkpoint.reading import open_checkpoint
from float8.metadata import CheckpointError, blame, mismatch, some
from float8.model.conversion import AFTER_QUANTIZING, replace_parameter
from float8.model.selection import Owner, is_transposed, owners_by_parameter
from float8.model.set_loras_state import refuse_set_loras
from float8.offload.weight_store import refuse_weights_kept_by_hooks
from float8.recipe import DENSE_DTYPES
from float8.tensor import Float8Tensor, quantize
from float8.tensor.writes import has_same_storage, read_only_reason


def load_(
    model: nn.Module,
    path: str | os.PathLike,
    *,
    prefix: str | None = None,
    device: str | torch.device | None = None,
    activations: str | None = None,
    strict: bool = True,
    plain_cast: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
) -> None:
    """Loads a checkpoint into a model, which may be on the meta device. Bad input raises before anything changes.

    The checkpoint's fp8 weights stay fp8. The model keeps its dtypes, unless it is all on the meta device and in
    float32, as a model is when no dtype was chosen: then it takes the checkpoint's.

    Args:
        prefix: what the checkpoint's keys have in front of the model's. Keys without it are left out. By default it is
            found, if only one fits.
        device: where the model ends up. By default tensors stay where they are, and meta ones go to the CPU.
        activations, plain_cast, revision, token, cache_dir, local_files_only, subfolder: as for `load`.
        strict: False allows keys that only the checkpoint has, and keys that only the model has and has values for.
    """
    hub = HubOptions(revision, token, cache_dir, local_files_only, subfolder)
    checkpoint = open_checkpoint(path, activations, hub, plain_cast=plain_cast)
    fill_model(unwrap_compiled(model), checkpoint, path, prefix, device, strict)


def fill_model(
    model: nn.Module,
    checkpoint: Checkpoint,
    path: Any,
    prefix: str | None = None,
    device: Any = None,
    strict: bool = True,
) -> None:
    refuse_set_loras(model, "load_")
    refuse_weights_kept_by_hooks(model, "load_")
    if any(map(offload_hook, model.modules())):
        raise ValueError("accelerate's offloading keeps its own copy of the weights. Call load_ before offloading")
    if prefix is None:
        checkpoint = in_model_layout(checkpoint, model)
    owners = {id(each[0].parameter): each for each in owners_by_parameter(model)}
    targets = model.state_dict(keep_vars=True)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    held = {*owners, *map(id, buffers.values())}
    if unsettable := [name for name, target in targets.items() if id(target) not in held or not _can_replace(target)]:
        raise TypeError(f"load_ cannot set {some(unsettable)}; use model.load_state_dict(float8.load(path))")
    names_by_id = collections.defaultdict(list)
    for name, target in targets.items():
        names_by_id[id(target)].append(name)
    kinds = {(parameter.is_meta, parameter.dtype) for parameter in model.parameters() if parameter.is_floating_point()}
    adopts_dtypes = kinds == {(True, torch.float32)}
    default_device = torch.device("cpu" if device is None else device)

    keys = _keys_by_name(model, checkpoint, list(names_by_id.values()), prefix, path)
    present = {identity: [keys[n] for n in names if n in keys] for identity, names in names_by_id.items()}
    absent = [names[0] for identity, names in names_by_id.items() if not present[identity]]
    missing = [name for name in absent if strict or targets[name].is_meta]
    unexpected = _unexpected_keys(model, keys, {*targets, *buffers}) if strict else []
    if problem := mismatch(missing, unexpected):
        raise CheckpointError(problem, path)
    for name, buffer in buffers.items():
        if name not in targets and buffer.is_meta and name in keys:  # persistent when the file was written
            present[id(buffer)] = [keys[name]]
    tensors = {id(tensor): tensor for tensor in (*targets.values(), *buffers.values())}
    present = {identity: found for identity, found in present.items() if found}
    entries = {i: _matched_to_target(checkpoint, found[0], tensors[i], owners.get(i)) for i, found in present.items()}
    values = computed_buffers(model, present)

    def read(identity: int, target: Tensor) -> Tensor:
        with blame(entries[identity].file, present[identity][0]):
            return _converted(entries[identity].read(), target, adopts_dtypes)

    for identity, (key, *others) in present.items():
        target = tensors[identity]
        for other in others:
            _check_tie(checkpoint, key, other)
        if target.is_meta:
            values[identity] = read(identity, target).to(default_device)
        else:  # it is read again below, since keeping it beside the model's own would hold the model twice
            read(identity, target)

    places = _buffer_owners(model) | owners
    del targets, buffers  # so that each old tensor is freed as it is replaced
    for identity in [*values, *(each for each in present if each not in values)]:
        target = tensors.pop(identity)
        try:
            value = values.pop(identity) if identity in values else read(identity, target)
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"{error}. The model holds only a part of the checkpoint") from None
        _assign(target, value.to(default_device if target.is_meta else target.device), places[identity])
        del value
    if device is not None:
        model.to(device)
    note_source(model, checkpoint)
    for listener in AFTER_QUANTIZING:
        listener(model)


def _can_replace(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, Float8Tensor)


def _keys_by_name(
    model: nn.Module, checkpoint: Checkpoint, tied_names: list[list[str]], prefix: str | None, path: Any
) -> dict[str, str]:
    """Returns the checkpoint's keys, by the names that they would have in the model."""
    keys = checkpoint.entries
    tensor_of = {name: index for index, names in enumerate(tied_names) for name in names}
    found = collections.defaultdict(set)  # the model's tensors that the checkpoint has under each prefix
    for key in keys:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[start:] in tensor_of:
                found[key[:start]].add(tensor_of[key[start:]])

    if prefix is None and "" not in found:
        # A model with a head takes its base model's checkpoint, also beside a transformers that has no conversions.
        base = f"{getattr(model, 'base_model_prefix', '')}."
        if base != "." and any(name.removeprefix(base) in keys for name in tensor_of):
            return {base + key: key for key in keys}
        counts = {each: len(tensors) for each, tensors in found.items() if 0 in tensors}
        best = max(counts.values(), default=0)
        if len(fitting := sorted(each for each in counts if counts[each] == best)) > 1:
            raise CheckpointError(f"the model fits under several prefixes; pass one: {some(fitting)}", path)
        prefix = fitting[0] if fitting else ""
    prefix = prefix or ""
    if prefix and not prefix.endswith(".") and not any(prefix + name in keys for name in tensor_of):
        prefix += "."
    return {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}


def _unexpected_keys(model: nn.Module, keys: dict[str, str], own_names: Collection[str]) -> list[str]:
    obsolete = [r"rotary_emb\.inv_freq$", *(getattr(model, IGNORED_KEYS, None) or ())]
    extra = [key for name, key in keys.items() if name not in own_names]
    # A cache that is not rounded to fp8 has no use for its scales, and is only the more exact for that.
    return [key for key in extra if not is_cache_scale(key) and not any(re.search(each, key) for each in obsolete)]


def _matched_to_target(checkpoint: Checkpoint, key: str, target: Tensor, owners: list[Owner] | None) -> Entry:
    """Returns the entry without its padding and turned as the model multiplies it, which only the model knows."""
    entry, shape = checkpoint.entries[key], tuple(target.shape)
    if entry.shape != shape and entry.shape == tuple(size + -size % entry.padded_to for size in shape):
        entry = entry.then(lambda w: w[: shape[0], : shape[1]].clone(), shape=shape)
    if entry.shape != shape:
        message = f"it has shape {list(entry.shape)}, but the model's has {list(shape)}"
        raise CheckpointError(message, entry.file, key)
    if entry.recipe and target.dtype not in DENSE_DTYPES and target.dtype.itemsize > 1:
        raise CheckpointError(f"it is an fp8 weight, but the model's is {target.dtype}", entry.file, key)
    if owners and target.is_floating_point() and not entry.dtype.is_floating_point:
        raise CheckpointError(f"it holds {entry.dtype} data, but the model's is {target.dtype}", entry.file, key)
    may_be_turned = entry.recipe and not entry.columns and not checkpoint.records_transposition
    if may_be_turned and owners and is_transposed(owners[0]) != entry.transposed:
        return entry.then(stored_the_other_way, transposed=not entry.transposed)
    return entry


def _check_tie(checkpoint: Checkpoint, key: str, other: str) -> None:
    if checkpoint.holder_of(key) == checkpoint.holder_of(other):
        return
    first, second = (checkpoint.entries[each].read() for each in (key, other))
    if first.shape != second.shape or not torch.equal(first, second.to(first.dtype)):
        message = f"the model ties it to {key}, but the checkpoint's values differ; untie them first"
        raise CheckpointError(message, checkpoint.entries[other].file, other)


def _converted(value: Tensor, target: Tensor, adopts_dtypes: bool) -> Tensor:
    adopts = adopts_dtypes and target.dtype == torch.float32 and value.dtype in DENSE_DTYPES
    dtype = value.dtype if adopts or (isinstance(value, Float8Tensor) and target.dtype.itemsize == 1) else target.dtype
    if isinstance(value, Float8Tensor):
        return value._with(dtype=dtype)
    if not isinstance(target, Float8Tensor):
        return value.to(dtype).contiguous()
    if target.is_meta and target.input_scale is not None:
        raise ValueError("it is dense, and the model's static weight has no input scale on the meta device")
    transposed, columns = target._layout.transposed, target._layout.columns
    matrices = value.flatten(1) if columns else target._oriented(value)
    stored = quantize(matrices, target.recipe, input_scale=target.input_scale)
    return stored._with(dtype=dtype, transposed=transposed, columns=columns)


def _buffer_owners(model: nn.Module) -> dict[int, list[Owner]]:
    owners = collections.defaultdict(list)
    for module_name, module in model.named_modules():
        for attribute, buffer in own_buffers(module).items():
            owners[id(buffer)].append(Owner(module, module_name, attribute))
    return owners


def _is_written_in_place(target: Any, value: Tensor) -> bool:
    """Keeps an fp8 weight that trains if it can, since an optimizer, DDP or compiled code may refer to it."""
    if target.is_meta or value.dtype != target.dtype:
        return False
    if not isinstance(value, Float8Tensor):
        return True
    has_same_form = has_same_storage(target, value) and target.recipe == value.recipe
    return target.requires_grad and has_same_form and not read_only_reason(target)


def _assign(target: Tensor, value: Tensor, owners: list[Owner]) -> None:
    becomes_fp8 = isinstance(value, Float8Tensor) and not isinstance(target, Float8Tensor)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if value.is_inference() != target.is_inference():
            value = value.clone()
        if _is_written_in_place(target, value):
            target.copy_(value)
        elif owners[0].attribute in own_parameters(owners[0].module):
            replace_parameter(owners, value, requires_grad=target.requires_grad and not becomes_fp8)
        else:
            for owner in owners:
                own_buffers(owner.module)[owner.attribute] = value
