"""Ops that make a new Float8Tensor out of the bytes of others, and ops on where those bytes live.

A copy that is only scratch memory for one of torch's formulas is dense.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from float8._compat._torch import DisableTorchFunctionSubclass, may_observe_operators, may_transform
from float8.recipe import DENSE_DTYPES, FORMATS, WHOLE
from float8.reference import SMALLEST_SCALE
from float8.tensor.base import UNCUT, Float8Tensor, wrap
from float8.tensor.buckets import bucket_of
from float8.tensor.scratch import is_scratch
from float8.tensor.strides import strides_of_copy
from float8.tensor.views import from_end, handles_fp8, stored_dim
from float8.tensor.wrapper import FUNCTIONS, OPERATORS, handles

aten = torch.ops.aten


@handles_fp8(aten.clone.default)
def _clone(w: Float8Tensor, memory_format: Any = None) -> Any:
    if is_scratch():
        return NotImplemented
    clone = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return w._without_window()._map(clone, strides_of_copy(w, memory_format))


@handles_fp8(aten._to_copy.default)
def _to_copy(w: Float8Tensor, dtype: Any = None, memory_format: Any = None, **placement: Any) -> Any:
    # Autocast narrows a product's weight, and that has to stay fp8. Formulas widen what they write to.
    narrows = dtype != w.dtype and dtype in (torch.bfloat16, torch.float16)
    moves = placement.get("device") not in (None, w.device)
    if dtype not in (None, *DENSE_DTYPES) or (is_scratch() and not (narrows or moves)):
        return NotImplemented
    move = functools.partial(aten._to_copy, memory_format=torch.contiguous_format, **placement)
    return w._without_window()._map(move, strides_of_copy(w, memory_format), dtype=dtype or w.dtype)


def _may_skip_dispatcher(w: Any) -> bool:
    """Tells whether a move may skip the dispatcher, which takes longer than an offloading hook's small copy."""
    is_watched = torch.compiler.is_compiling() or may_observe_operators() or may_transform()
    return not is_watched and type(w) is Float8Tensor and type(w._qdata) is Tensor


@handles(FUNCTIONS, Tensor.to)
def _to(w: Any, *args: Any, **options: Any) -> Any:
    # This is the form in which `nn.Module.to` casts, as diffusers' layerwise casting does after each forward. A module
    # is cast to fp8 to save memory, which is done already, and a plain cast would drop the scales.
    if len(args) == 3 and isinstance(args[1], torch.dtype) and args[1] in FORMATS and isinstance(w, Float8Tensor):
        return w.to(args[0], None, args[2], **options)
    return _to_gpu(w, *args, **options)


def _to_gpu(w: Any, *args: Any, non_blocking: bool = False, **options: Any) -> Any:
    """Returns what `_to_copy` gives for the commonest move."""
    if not _may_skip_dispatcher(w) or options or len(args) != 1 or type(device := args[0]) is not torch.device:
        return NotImplemented
    if not w._qdata.is_cpu or device.type != "cuda" or w._layout.window != UNCUT:
        return NotImplemented
    with DisableTorchFunctionSubclass():
        if w.requires_grad:
            return NotImplemented
        strides = strides_of_copy(w)

    def moved(inner: Tensor) -> Tensor:
        return inner.to(device, non_blocking=non_blocking, memory_format=torch.contiguous_format)

    input_scale = None if w._input_scale is None else moved(w._input_scale)
    return wrap(moved(w._qdata), moved(w._scale), input_scale, w._layout, strides=strides)


@handles_fp8(aten.empty_like.default)
def _empty_like(w: Float8Tensor, dtype: Any = None, **options: Any) -> Any:
    return NotImplemented if dtype not in (None, *DENSE_DTYPES) or is_scratch() else blank_like(w, dtype, **options)


@handles(FUNCTIONS, Tensor.new_empty)
def _new_empty(w: Any, *args: Any, **options: Any) -> Any:
    """Returns an empty fp8 tensor, which is how `dcp.async_save` stages a subclass."""
    is_host_twin = options == {"device": "cpu"} and len(args) == 1 and isinstance(args[0], torch.Size)
    if is_host_twin and isinstance(w, Float8Tensor) and args[0] == w.shape:
        return torch.empty_like(w, device="cpu")
    return NotImplemented


def blank_like(w: Float8Tensor, dtype: Any = None, memory_format: Any = None, **placement: Any) -> Float8Tensor:
    """Zeros, since a write to part of a block reads the rest of it."""
    blank = functools.partial(torch.empty_like, memory_format=torch.contiguous_format, **placement)
    result = w._without_window()._map(blank, strides_of_copy(w, memory_format), dtype=dtype or w.dtype)
    result._qdata.view(torch.uint8).zero_()
    result._scale.fill_(SMALLEST_SCALE)
    if w._input_scale is not None and result._input_scale is not None:
        # A dense tensor copied in brings no input scale. Where there is none to keep, products give NaN.
        result._input_scale.fill_(math.nan) if w.is_meta else result._input_scale.copy_(w._input_scale)
    return result


@handles_fp8(aten._pin_memory.default)
def _pin_memory(w: Float8Tensor, device: Any = None) -> Any:
    return w._without_window()._map(lambda inner: aten._pin_memory(inner.contiguous(), device), strides_of_copy(w))


@handles_fp8(aten.is_pinned.default)
def _is_pinned(w: Float8Tensor, device: Any = None) -> bool:
    return all(aten.is_pinned(inner, device) for inner in w._inner_tensors())


@handles(FUNCTIONS, Tensor.is_pinned)
def _is_pinned_directly(w: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not _may_skip_dispatcher(w):
        return NotImplemented
    return all(inner.is_pinned() for inner in w._inner_tensors())


@handles_fp8(aten.record_stream.default)
def _record_stream(w: Float8Tensor, stream: Any) -> None:
    for inner in w._inner_tensors():
        inner.record_stream(stream)


@handles_fp8(aten.index_select.default)
def _select_experts(w: Float8Tensor, dim: int, index: Tensor) -> Any:
    if from_end(w, dim) >= -2:
        return _gather_dense(w, dim, index)
    if is_scratch():
        return NotImplemented
    return w._without_window()._map(lambda inner: inner.index_select(dim, index))


@handles_fp8(aten.index.Tensor)
def _index(w: Float8Tensor, indices: Sequence[Tensor | None]) -> Any:
    masks = [index for index in indices if index is not None and index.dtype in (torch.bool, torch.uint8)]
    indexed_dims = len(indices) + sum(mask.ndim - 1 for mask in masks)
    if indexed_dims <= w.ndim - 2 and not is_scratch():
        return w._without_window()._map(lambda inner: aten.index(inner, indices))
    if w.ndim == 2 and len(indices) == 1 and indices[0] is not None and indices[0].dtype in (torch.int32, torch.int64):
        rows = indices[0].to(w.device)
        return _embedding(w, torch.where(rows < 0, rows + w.shape[0], rows))
    return NotImplemented


@handles_fp8(aten.embedding.default)
def _embedding(w: Float8Tensor, indices: Tensor, *gradient_options: Any) -> Any:
    return _gather_dense(w, 0, indices.flatten()).view(*indices.shape, w.shape[1]) if w.ndim == 2 else NotImplemented


def _gather_dense(w: Float8Tensor, dim: int, index: Tensor) -> Tensor:
    """Dequantizes just these rows or columns."""
    w, dim = w._without_window(), stored_dim(w, dim)
    block = list(w._block)
    qdata = w._qdata.view(torch.uint8).index_select(dim, index).view(w._qdata.dtype)
    scale = w._scale
    if block[dim] != WHOLE:
        scale, block[dim] = scale.index_select(dim, index // block[dim]), 1
    return w._oriented(torch.ops.float8.dequantize(qdata, scale, *block, w.dtype)).contiguous()


@handles(OPERATORS, aten.cat.default)
def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    if is_scratch():
        return NotImplemented
    bucket = bucket_of(tensors) if dim == 0 else None
    return concatenate(tensors, dim) if bucket is None else bucket


def concatenate(tensors: Sequence[Any], dim: int = 0) -> Any:
    """Keeps every byte. Where a boundary falls inside a block, the result has finer blocks."""
    first = tensors[0]
    if not all(isinstance(w, Float8Tensor) and not w._layout.columns and _kind(w) == _kind(first) for w in tensors):
        return NotImplemented
    tensors = [w._without_window() for w in tensors]
    dim = stored_dim(first, dim)
    datas = [w._qdata for w in tensors]
    qdata = torch.cat([data.view(torch.uint8) for data in datas], dim).view(first._qdata.dtype)

    block = [math.gcd(*(w._block[axis] for w in tensors)) for axis in (-2, -1)]
    if dim >= -2 and len(tensors) > 1:
        sizes = [int(data.shape[dim]) for data in datas]
        if dim == -2 and block == [WHOLE, WHOLE]:
            block[dim] = 1  # the "row" recipe
        else:
            block[dim] = math.gcd(block[dim], *(sizes if block[dim] == WHOLE else sizes[:-1])) or 1
    scale = torch.cat([w._regridded((block[0], block[1])) for w in tensors], dim)

    input_scale = None
    if first._input_scale is not None:
        input_scales = [w._input_scale for w in tensors]
        # Joined weights share their input, and the largest scale clips none of it.
        input_scale = torch.cat(input_scales, dim) if dim < -2 else torch.stack(input_scales).amax(0)
    recipe = first._recipe_with((block[0], block[1]), qdata.shape)
    return wrap(qdata, scale, input_scale, first._layout._replace(recipe=recipe, window=UNCUT))


def _kind(w: Float8Tensor) -> tuple:
    """Returns what must agree for tensors to be joined in fp8."""
    return w.ndim, w.dtype, w._layout.transposed, dataclasses.replace(w._layout.recipe, granularity="row")


@handles(OPERATORS, aten.stack.default)
def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)
