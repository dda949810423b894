"""What this folder's kernels ask of their tensors, and how they are given them."""

import math

from torch import Tensor

from float8.kernels.specs import TensorSpec, contiguous_strides
from float8.recipe import count_blocks

_LARGEST_SIZE = 2**30  # rows and columns are counted in 32 bits; offsets have 64


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def count_tiles(spec: TensorSpec, tile: tuple[int, int]) -> int:
    """Returns how many blocks tiles.cuh needs for a matrix or a stack."""
    *stack, rows, columns = spec.shape
    return math.prod(stack) * count_blocks(rows, tile[0]) * count_blocks(columns, tile[1])


def size_refusal(spec: TensorSpec) -> str | None:
    fits = spec.numel() > 0 and max(*spec.shape, count_tiles(spec, (128, 128))) <= _LARGEST_SIZE
    return None if fits else "takes between 1 and 2^30 rows, columns and tiles"


def layout_refusal(*specs: TensorSpec | None) -> str | None:
    for spec in filter(None, specs):
        for size, stride, wanted in zip(spec.shape, spec.strides, contiguous_strides(spec.shape), strict=True):
            if size > 1 and stride != wanted:
                return "needs contiguous tensors"
    return None


def has_whole_vectors(x: TensorSpec, factors: TensorSpec | None) -> bool:
    return x.shape[-1] % 8 == 0 and x.is_aligned and (factors is None or factors.is_aligned)
