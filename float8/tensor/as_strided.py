"""Ops that address a tensor's storage. A wrapper has none, so they work where its own values are all that they need."""

from typing import Any

import torch
from torch import Tensor

from float8.tensor.base import Float8Tensor
from float8.tensor.dense_view import DenseView, dense_view
from float8.tensor.strides import memory_order
from float8.tensor.wrapper import OPERATORS, Wrapper, handles

aten = torch.ops.aten


def _as_storage(w: Any, offset: int | None) -> Any:
    """Returns a contiguous view that has w's elements where its strides say that they are."""
    source = w._source if isinstance(w, DenseView) else w
    is_at_start = w.numel() == source.numel() and source.qdata.storage_offset() == 0
    if not w.is_contiguous():
        w = dense_view(aten.permute.default, w, memory_order(w))
    if not w.is_contiguous() or (offset is not None and not is_at_start):
        raise RuntimeError("as_strided cannot see the storage around a part of a Float8Tensor; clone the part first")
    return w


@handles(OPERATORS, aten.as_strided.default, aten._reshape_alias.default)
def _as_strided(w: Any, shape: list[int], strides: list[int], offset: int | None = None) -> Any:
    if isinstance(w, Float8Tensor) and (tuple(shape), tuple(strides), offset or 0) == (w.shape, w.stride(), 0):
        return w._with(strides)  # FSDP2 does this to every weight that it gathers
    return dense_view(aten.as_strided.default, _as_storage(w, offset), shape, strides, offset)


@handles(OPERATORS, aten.as_strided_copy.default)
def _as_strided_copy(w: Any, shape: list[int], strides: list[int], offset: int | None = None) -> Tensor:
    return _as_strided(w, shape, strides, offset).dequantize()


@handles(OPERATORS, aten.as_strided_scatter.default)
def _as_strided_scatter(w: Tensor, source: Tensor, shape: list[int], strides: list[int], offset: Any = None) -> Any:
    if isinstance(w, Wrapper):
        _as_storage(w, offset)  # raises unless a dequantized copy is laid out as w claims to be
    return NotImplemented


@handles(OPERATORS, aten.is_set_to.default)
def _is_set_to(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, DenseView) and isinstance(second, DenseView):
        return first._steps == second._steps and _is_set_to(first._source, second._source)
    return isinstance(first, Float8Tensor) and isinstance(second, Float8Tensor) and first.qdata.is_set_to(second.qdata)
