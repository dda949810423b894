"""`load_state_dict` replaces a weight, and so gives the bytes that quantizing gives, however near the old values are.

It only calls `copy_`, which would take near values for an update. So a module that holds an fp8 tensor gets a hook,
which hands `copy_` the new values as fp8. It also takes a weight as a native file stores it, with its scales under keys
of their own, which is what transformers' Trainer loads when it resumes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from float8._compat import _torch
from float8._compat._torch import own_buffers, own_parameters
from float8.recipe import count_blocks
from float8.tensor.base import Float8Tensor
from float8.tensor.writes import has_same_bytes, has_same_storage

# Bare scales do not say how large their blocks are. Every size has neighbours that give the same grid, so only these
# are considered. Powers of two never share a grid with each other.
_USUAL_BLOCK_SIDES = sorted({*range(16, 129, 16), *(2**power for power in range(16))})


def _is_fp8(tensor: Any) -> bool:
    return isinstance(_torch.local_part(tensor), Float8Tensor)


def _has_fp8_gradients(tensor: Tensor) -> bool:
    return _torch.local_part(tensor)._layout.fp8_gradients


def as_loaded_into(target: Tensor, value: Tensor) -> Tensor:
    """Returns what `target` is to hold once `value` is loaded into it, in memory of its own."""
    with torch.no_grad():
        return torch.empty_like(target).copy_(value)  # an fp8 blank holds zeros, of which nothing is an update


def _doubt_about_blocks(target: Float8Tensor) -> str | None:
    """Says which other blocks than the target's would have scales of the same shape, if any."""
    for size, side, direction in zip(target._qdata.shape[-2:], target._block, ("high", "wide"), strict=True):
        count = count_blocks(size, side)
        others = [other for other in _USUAL_BLOCK_SIDES if other != side and count_blocks(size, other) == count]
        if count > 1 and others:
            return f"whether its blocks are {side} {direction}, as the model's are, or {others[0]}"
    return None


def _join_scales(state_dict: dict[str, Any], key: str, target: Float8Tensor) -> None:
    """Replaces bare fp8 data and its scales with a Float8Tensor, if they are stored just as the target's are."""
    keys = [key, f"{key}_scale"]
    if getattr(state_dict.get(key), "dtype", None) != target._qdata.dtype:
        return
    target = target._without_window()
    own = [target._unflattened(target._qdata), target._scale]
    if target.input_scale is not None:
        keys.append(f"{key}_input_scale")
        own.append(target.input_scale)
    for name, part in zip(keys, own, strict=True):
        if name not in state_dict or (state_dict[name].shape, state_dict[name].dtype) != (part.shape, part.dtype):
            return
    qdata, scale, *input_scale = (state_dict.pop(name) for name in keys)
    if not all((each.isfinite() & (each >= 0)).all() for each in (scale, *input_scale)):
        raise ValueError(f"{key} has a scale that is negative or not finite")
    doubt = _doubt_about_blocks(target)
    if doubt and (target.is_meta or not all(map(has_same_bytes, own, (qdata, scale)))):
        raise ValueError(
            f"{key}_scale does not say {doubt}. Read the checkpoint with float8.load_(model, path), which knows its "
            "recipe. To resume a Trainer, do that before you make the optimizer"
        )
    joined = Float8Tensor(qdata, scale, target.recipe, target.dtype, *input_scale)
    state_dict[key] = joined._with(transposed=target._layout.transposed)


def _quantize_loaded(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict, *_: Any) -> None:
    """Quantizes what is loaded into fp8 weights. Pickled models name this hook as `float8._quantize_loaded`."""
    for name, target in (*own_parameters(module).items(), *own_buffers(module).items()):
        if isinstance(target, Float8Tensor):
            _join_scales(state_dict, prefix + name, target)
        value = state_dict.get(prefix + name)
        if target is None or not _is_fp8(target) or not isinstance(value, Tensor) or value.shape != target.shape:
            continue
        if metadata.get("assign_to_params_buffers"):
            if _is_fp8(value) and _has_fp8_gradients(value) != _has_fp8_gradients(target):
                state_dict[prefix + name] = value = value.detach()  # torch keeps `requires_grad` in the same way
                _torch.local_part(value)._set_fp8_gradients(_has_fp8_gradients(target))
            continue
        is_raw = not isinstance(value, Float8Tensor) and value.dtype.itemsize == 1  # `copy_` judges bare fp8 data
        if not (target.is_meta or is_raw or has_same_storage(target, value)):
            state_dict[prefix + name] = as_loaded_into(target, value)


_quantize_loaded.__module__ = "float8"


def _add_hook(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if _is_fp8(tensor) and not _torch.has_hook(module, _quantize_loaded):
        module.register_load_state_dict_pre_hook(_quantize_loaded)


def add_load_hooks(model: nn.Module) -> None:
    """Covers the weights that became fp8 without being assigned to their module."""
    for module in model.modules():
        for name, parameter in own_parameters(module).items():
            _add_hook(module, name, parameter)


nn.modules.module.register_module_parameter_registration_hook(_add_hook)
nn.modules.module.register_module_buffer_registration_hook(_add_hook)
