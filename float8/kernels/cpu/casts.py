"""Calls quantize.cpp, dequantize.cpp and stochastic_round.cpp."""

import math
import struct

import torch
from torch import Tensor

from float8.kernels.cpu.runtime import DENSE_CODES, FP8_CODES, Kernel
from float8.kernels.entry import bounded
from float8.recipe import Block, grid_shape

_QUANTIZE = struct.Struct("3P 10q 2d")
_DEQUANTIZE = struct.Struct("3P 11q")
_STOCHASTIC_ROUND = struct.Struct("3P 4q")


def _matrix_refusal(kernel: Kernel, matrix: Tensor, dense: torch.dtype) -> str | None:
    if reason := kernel.refusal(matrix.device, dense):
        return reason
    if matrix.numel() == 0 or matrix.stride(1) != 1:
        return "needs rows that are contiguous and not empty"
    return kernel.build_refusal()


def quantize_refusal(kernel: Kernel, x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None) -> str | None:
    return _matrix_refusal(kernel, x, x.dtype)


def quantize(
    kernel: Kernel,
    x: Tensor,
    block: Block,
    dtype: torch.dtype,
    amax_min: float = 0.0,
    amax_max: float = math.inf,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    qdata = x.new_empty(x.shape, dtype=dtype)
    grid = x.new_zeros(grid_shape(x.shape, block), dtype=torch.float32) if scale is None else scale
    addresses = x.data_ptr(), qdata.data_ptr(), grid.data_ptr()
    sizes = *grid.stride(), *bounded(block, x.shape), x.stride(0), *x.shape
    types = DENSE_CODES[x.dtype], FP8_CODES[dtype]
    kernel(_QUANTIZE.pack(*addresses, *sizes, scale is not None, *types, amax_min, amax_max))
    return qdata, grid


def dequantize_refusal(kernel: Kernel, qdata: Tensor, dtype: torch.dtype) -> str | None:
    return _matrix_refusal(kernel, qdata, dtype)


def dequantize_into(
    kernel: Kernel, out: Tensor, qdata: Tensor, scale: Tensor, block: Block, first_row: int = 0, first_column: int = 0
) -> Tensor:
    """Fills the contiguous `out` with a piece of the matrix. The piece may cut through blocks."""
    addresses = qdata.data_ptr(), out.data_ptr(), scale.data_ptr()
    sizes = *scale.stride(), *bounded(block, qdata.shape), qdata.stride(0), first_row, first_column, *out.shape
    kernel(_DEQUANTIZE.pack(*addresses, *sizes, DENSE_CODES[out.dtype], FP8_CODES[qdata.dtype]))
    return out


def dequantize(kernel: Kernel, qdata: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    return dequantize_into(kernel, qdata.new_empty(qdata.shape, dtype=dtype), qdata, scale, block)


def stochastic_round_refusal(kernel: Kernel, x: Tensor) -> str | None:
    return kernel.refusal(x.device, x.dtype) or (kernel.build_refusal() if x.numel() else "needs at least one element")


def stochastic_round(kernel: Kernel, x: Tensor, dtype: torch.dtype, seed: Tensor, first_index: int = 0) -> Tensor:
    x = x.contiguous()
    codes = x.new_empty(x.shape, dtype=dtype)
    addresses = x.data_ptr(), codes.data_ptr(), seed.data_ptr()
    kernel(_STOCHASTIC_ROUND.pack(*addresses, x.numel(), first_index, DENSE_CODES[x.dtype], FP8_CODES[dtype]))
    return codes
