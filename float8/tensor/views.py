"""Views that stay fp8. They share data and scales with their base."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from float8.recipe import block_of
from float8.tensor.base import UNCUT, Float8Tensor, Layout, wrap
from float8.tensor.block_slicing import cover, indices
from float8.tensor.dense_view import DenseView, dense_view
from float8.tensor.strides import on_meta, strides_of_view
from float8.tensor.wrapper import OPERATORS, Handler, handles, is_tracing, views_tracked

aten = torch.ops.aten


def handles_fp8(*operators: Any) -> Any:
    """Registers a handler that applies only if the op's first argument is a Float8Tensor."""

    def register(handler: Handler) -> Handler:
        def guarded(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return handler(tensor, *args, **kwargs) if isinstance(tensor, Float8Tensor) else NotImplemented

        handles(OPERATORS, *operators)(guarded)
        return handler

    return register


def from_end(w: torch.Tensor, dim: int) -> int:
    """Returns the dimension as a negative number: -1 and -2 are the matrix, and lower ones count experts."""
    if not -w.ndim <= dim < w.ndim:
        raise IndexError(f"dimension {dim} is out of range for a tensor with {w.ndim} dimensions")
    return dim % w.ndim - w.ndim


def stored_dim(w: Float8Tensor, dim: int) -> int:
    dim = from_end(w, dim)
    return -3 - dim if dim >= -2 and w._layout.transposed else dim


@handles(OPERATORS, aten.detach.default, aten.alias.default)
def _alias(w: Float8Tensor | DenseView) -> Any:
    if isinstance(w, DenseView):
        return DenseView(w._source, w._steps, w.shape, w.stride(), w.dtype)
    # Inner tensors of its own make it count as a user of the memory, which `set_loras` must then leave alone.
    with views_tracked():
        qdata, scale = (w._qdata, w._scale) if is_tracing() else (w._qdata.detach(), w._scale.detach())
    return wrap(qdata, scale, w._input_scale, w._layout, strides=w.stride())


@handles_fp8(aten.permute.default)
def _permute(w: Float8Tensor, dims: list[int]) -> Any:
    if dims == [1, 0]:  # `x @ w.T` comes this way
        return _t(w)
    order = [from_end(w, dim) for dim in dims]
    if len(order) != w.ndim or sorted(order[-2:]) != [-2, -1]:
        return NotImplemented
    transposed = w._layout.transposed != (order[-1] == -2)
    strides = [w.stride(dim) for dim in order]
    if order[:-2] == list(range(-w.ndim, -2)):
        return w._with(strides, transposed=transposed)
    return w._map(lambda inner: inner.permute(*order[:-2], -2, -1), strides, transposed=transposed)


@handles_fp8(aten.transpose.int)
def _transpose(w: Float8Tensor, first: int, second: int) -> Any:
    order = list(range(w.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(w, order)


@handles_fp8(aten.t.default)
def _t(w: Float8Tensor) -> Any:
    if w.ndim != 2:
        return NotImplemented
    recipe, dtype, transposed, window, _, fp8_gradients = w._layout
    layout = Layout(recipe, dtype, not transposed, window, (), fp8_gradients)
    return wrap(w._qdata, w._scale, w._input_scale, layout, w.shape[::-1], w.stride()[::-1])


@handles_fp8(aten.slice.Tensor)
def slice_(w: Float8Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    if step <= 0:
        return NotImplemented
    strides = list(w.stride())
    strides[dim] *= step
    dim = stored_dim(w, dim)
    if dim < -2:
        return w._map(lambda inner: aten.slice(inner, dim, start, end, step), strides)
    size, window = int(w._qdata.shape[dim]), list(w._layout.window)
    wanted = indices(window[dim], size)[start:end:step]
    data, scales, window[dim] = cover(wanted, size, block_of(w._layout.recipe)[dim])
    with views_tracked():
        qdata = aten.slice(w._qdata, dim, data.start, data.stop, data.step or 1)
        scale = aten.slice(w._scale, dim, scales.start, scales.stop, scales.step or 1)
    return wrap(qdata, scale, w._input_scale, w._layout._replace(window=(window[0], window[1])), strides=strides)


@handles_fp8(aten.select.int)
def _select(w: Float8Tensor, dim: int, index: int) -> Any:
    dim = from_end(w, dim)
    if dim < -2:
        return w._map(lambda inner: inner.select(dim, index), w.stride()[:dim] + w.stride()[dim + 1 :])
    if not -w.shape[dim] <= index < w.shape[dim]:
        raise IndexError(f"index {index} is out of bounds for dimension {dim % w.ndim} with size {w.shape[dim]}")
    index %= w.shape[dim]
    return dense_view(aten.select.int, slice_(w, dim, index, index + 1), dim, 0)


@handles_fp8(aten.unbind.int)
def _unbind(w: Float8Tensor, dim: int = 0) -> Any:
    return [_select(w, dim, index) for index in range(w.shape[dim])]


@handles_fp8(aten.split_with_sizes.default)
def _split_with_sizes(w: Float8Tensor, sizes: list[int], dim: int = 0) -> Any:
    if sum(sizes) != w.shape[dim] or min(sizes, default=0) < 0:
        raise RuntimeError(f"sizes {sizes} do not split dimension {dim}, of size {w.shape[dim]}")
    return [slice_(w, dim, *bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@handles_fp8(aten.split.Tensor)
def _split(w: Float8Tensor, size: int, dim: int = 0) -> Any:
    if size <= 0:
        return NotImplemented
    return [slice_(w, dim, start, start + size) for start in range(0, max(w.shape[dim], 1), size)]


def _view_experts(w: Float8Tensor, view: Callable[[torch.Tensor], torch.Tensor]) -> Float8Tensor:
    """Returns a view that leaves the last two dimensions alone."""
    return w._map(view, on_meta(view, w).stride())


# Their schemas do not say that they return views.
OPERATORS[aten.unsafe_split.Tensor] = aten.split.Tensor
OPERATORS[aten.unsafe_split_with_sizes.default] = aten.split_with_sizes.default


@handles_fp8(aten.unsqueeze.default)
def _unsqueeze(w: Float8Tensor, dim: int) -> Any:
    dim = dim - w.ndim - 1 if dim >= 0 else dim
    return _view_experts(w, lambda tensor: tensor.unsqueeze(dim)) if dim < -2 else NotImplemented


@handles_fp8(aten.squeeze.dim)
def _squeeze(w: Float8Tensor, dim: int) -> Any:
    return _view_experts(w, lambda tensor: tensor.squeeze(dim)) if from_end(w, dim) < -2 else NotImplemented


@handles_fp8(aten.expand.default)
def _expand(w: Float8Tensor, shape: list[int], implicit: bool = False) -> Any:
    if len(shape) < w.ndim or any(shape[dim] not in (-1, w.shape[dim]) for dim in (-2, -1)):
        return NotImplemented
    return _view_experts(w, lambda tensor: tensor.expand(*shape[:-2], -1, -1))


@handles_fp8(aten.view.default, aten._unsafe_view.default)
def _view(w: Float8Tensor, shape: list[int]) -> Any:
    """Regroups experts, where their strides allow it."""
    if tuple(shape) == w.shape:
        return w._with(w.stride())
    if list(shape[-2:]) != list(w.shape[-2:]) or 0 in shape:
        return view_columns(w, shape)
    stacked = [dim for dim in range(w.ndim - 2) if w.shape[dim] > 1]
    for inner, (outer_dim, next_dim) in itertools.product(w._inner_tensors(), itertools.pairwise(stacked)):
        if inner.stride(outer_dim) != inner.stride(next_dim) * w.shape[next_dim]:
            return NotImplemented
    if -1 not in shape and math.prod(shape) != w.numel():
        return NotImplemented
    return w._map(lambda inner: inner.view(*shape[:-2], *inner.shape[-2:]), strides_of_view(w, shape))


def view_columns(w: Float8Tensor, shape: list[int]) -> Any:
    """Views a matrix as a convolution's weight, and back."""
    if w._qdata.ndim != 2 or w._layout.transposed or w._layout.window != UNCUT or len(shape) < 2 or not w.numel():
        return NotImplemented
    rows, *columns = (size if size != -1 else w.numel() // (-math.prod(shape) or 1) for size in shape)
    if rows != w.shape[0] or math.prod(columns) != w._qdata.shape[1] or min(columns) < 0:
        return NotImplemented
    return w._with(strides_of_view(w, shape), columns=tuple(columns) if len(columns) > 1 else ())
