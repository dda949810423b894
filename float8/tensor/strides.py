"""A wrapper reports the strides that a dense tensor would have in its place, however its fp8 data is stored.

torch decides by them whether `contiguous` and `reshape` copy, and how a result is laid out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from float8._compat import _torch

Strides = Sequence[int] | None  # None is contiguous


def memory_order(tensor: Tensor) -> list[int]:
    """Returns the dimensions from the outermost to the innermost."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])


def strides_of_copy(tensor: Tensor, memory_format: torch.memory_format | None = None) -> Strides:
    """Returns what `clone` gives: no gaps, and unless a format is named, the tensor's own order of dimensions."""
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return on_meta(torch.empty_like, tensor, memory_format=memory_format).stride()
    if memory_format == torch.contiguous_format or (tensor.ndim < 4 and tensor.is_contiguous()):
        return None  # with more dimensions, a contiguous 1 x 1 kernel may be channels_last as well
    return tensor.stride() if _has_no_gaps(tensor) else on_meta(torch.empty_like, tensor).stride()


def _has_no_gaps(tensor: Tensor) -> bool:
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != covered:
            return False
        covered *= size
    return True


def strides_of_view(tensor: Tensor, shape: Sequence[int]) -> Strides:
    """Returns a view's strides. Where those of a dense tensor would not allow the view, it counts as contiguous."""
    try:
        return None if tensor.is_contiguous() else on_meta(Tensor.view, tensor, shape).stride()
    except RuntimeError:
        return None


def on_meta(op: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Returns the op's result for a meta tensor of this shape and these strides. No tracer sees it."""
    with _torch.disable_current_modes():
        return op(
            torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"), *args, **kwargs
        )
