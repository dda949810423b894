"""The arithmetic of slices that cut through blocks of scales, one dimension at a time."""

import math

import torch
from torch import Tensor

from float8.recipe import WHOLE, count_blocks

Span = range | None  # the part of a dimension that a view shows; None shows all of it


def indices(span: Span, size: int) -> range:
    return range(size) if span is None else span


def as_slice(span: Span) -> slice:
    return slice(None) if span is None else slice(span.start, span.stop, span.step)


def cover(wanted: range, size: int, block_size: int) -> tuple[slice, slice, Span]:
    """Returns the data and scales of the fewest whole blocks around some indices, and the indices' place in them."""
    if block_size == 1:
        return as_slice(wanted), as_slice(wanted), None
    if block_size == WHOLE:
        start, stop, scales = 0, size, slice(None)
    else:
        scales = slice(wanted[0] // block_size, wanted[-1] // block_size + 1) if wanted else slice(0, 0)
        start, stop = scales.start * block_size, min(scales.stop * block_size, size)
    span = range(wanted[0] - start, wanted[-1] + 1 - start, wanted.step) if wanted else range(0)
    return slice(start, stop), scales, None if len(wanted) == stop - start else span


def refined_size(span: Span, block_size: int) -> int:
    """Returns the largest block size that, counted from the span's start, never straddles two original blocks."""
    if span is None or block_size == WHOLE or span.stop <= block_size:
        return block_size
    return math.gcd(span.start, block_size) if span.step == 1 else 1


def regrid(scale: Tensor, dim: int, shown: range, block_size: int, new_size: int) -> Tensor:
    """Returns the scales of the `shown` indices along `dim`, for blocks of `new_size` that straddle no old one."""
    first_indices = torch.arange(count_blocks(len(shown), new_size), device=scale.device) * (new_size * shown.step)
    owners = first_indices * 0 if block_size == WHOLE else (first_indices + shown.start) // block_size
    return scale.index_select(dim, owners)
