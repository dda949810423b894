"""The two backward products of `x @ weight.T` in fp8, and the casts that give their operands.

Tensor cores want both operands contiguous along the sum, and a scale that changes along it costs them time. So the
input's gradient takes a transposed weight, and the weight's gradient takes a scale for each column of its operands.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from float8.recipe import WHOLE, Quantized, activation_dtype, count_blocks
from float8.reference.casts import block_indices, dequantize, quantize
from float8.reference.products import linear

Quantizer = Callable[..., tuple[Tensor, Tensor]]

ROW = 1, WHOLE
# Tensor cores sum this many terms with one scale. Tokens are padded to a multiple of it, which any product takes.
SUM_STEP = 128


class CastColumns(NamedTuple):
    """What `quantize_columns` makes of x [..., M, N]."""

    columns: Tensor  # fp8 [..., N, M padded with zeros]
    column_scale: Tensor  # [..., N, 1]
    rows: Tensor | None = None  # fp8 [..., M, N]
    row_scale: Tensor | None = None  # [..., M, 1]


def padded_length(tokens: int) -> int:
    return count_blocks(tokens, SUM_STEP) * SUM_STEP


def nonzero_bits(dtype: torch.dtype) -> int:
    """Returns the bits of which any makes a code other than zero. e4m3fnuz has its NaN in place of a negative zero."""
    return 0xFF if dtype == torch.float8_e4m3fnuz else 0x7F


def transpose(qdata: Tensor, row_scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Returns contiguous data [..., K, N] for data [..., N, K], and the factors [..., N] for its rows' scales.

    A row of zeros has the factor zero. Its scale may be anything, often 1, and would crowd out the other rows' factors.
    """
    codes = qdata.view(torch.uint8)
    turned = codes.mT.clone(memory_format=torch.contiguous_format).view(qdata.dtype)
    if row_scale is None:
        return turned, None
    return turned, row_scale.where((codes & nonzero_bits(qdata.dtype)).bool().any(-1), 0)


def _quantize_rows(x: Tensor, dtype: torch.dtype, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    qdata, scale = quantizer(x.flatten(0, -2), ROW, dtype)
    return qdata.view(x.shape), scale.view(*x.shape[:-1], 1)


def quantize_scaled_rows(
    x: Tensor, dtype: torch.dtype, factors: Tensor, offsets: Tensor | None = None, quantizer: Quantizer = quantize
) -> tuple[Tensor, Tensor]:
    """Quantizes the rows of x [M, N] times factors [N].

    With offsets the factors are [E, N], and each row takes its expert's. Rows that no expert has take the last one's.
    """
    if offsets is not None:
        rows = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
        factors = factors[torch.searchsorted(offsets[:-1], rows, right=True)]
    return _quantize_rows(x.float() * factors, dtype, quantizer)


def quantize_columns(
    x: Tensor, dtype: torch.dtype, factors: Tensor | None = None, quantizer: Quantizer = quantize
) -> CastColumns:
    """Quantizes the columns of x [..., M, N], and with factors [..., N] also the rows of x times those."""
    tokens = x.shape[-2]
    columns = _quantize_rows(F.pad(x.mT, (0, padded_length(tokens) - tokens)).contiguous(), dtype, quantizer)
    if factors is None:
        return CastColumns(*columns)
    return CastColumns(*columns, *_quantize_rows(x.float() * factors.unsqueeze(-2), dtype, quantizer))


def turn_weight(
    weight: Quantized,
    transpose: Callable[..., tuple[Tensor, Tensor | None]] = transpose,
    dequantize: Callable[..., Tensor] = dequantize,
    quantize_columns: Callable[..., CastColumns] = quantize_columns,
) -> tuple[Quantized, Tensor | None]:
    """Returns a weight [..., N, K] as [..., K, N], and the factors [..., N] that the incoming gradient has to take."""
    qdata, scale, (block_rows, block_columns) = weight
    *stack, outputs, inputs = qdata.shape
    row_blocks, column_blocks = scale.shape[-2:]
    if column_blocks > 1 and (row_blocks == 1 or block_rows % SUM_STEP == 0):
        return Quantized(transpose(qdata)[0], scale.mT.contiguous(), (block_columns, block_rows)), None

    if block_rows != 1:
        scale = scale[..., block_indices(slice(0, outputs), block_rows, scale.device), :]
    if column_blocks == 1:
        turned, factors = transpose(qdata, scale[..., 0].contiguous())
        return Quantized(turned, scale.new_ones(*stack, 1, 1), (WHOLE, WHOLE)), factors

    # Small blocks have scales that change too often along the sum and cannot leave it, so the values are rounded again.
    codes = qdata.view(torch.uint8).flatten(0, -2).view(qdata.dtype)
    dense = dequantize(codes, scale.flatten(0, -2), (1, block_columns), torch.bfloat16)
    cast = quantize_columns(dense.reshape(*stack, outputs, inputs).contiguous(), activation_dtype(qdata.dtype))
    return Quantized(cast.columns[..., :outputs], cast.column_scale, ROW), None


def input_gradient(grad: Tensor, weight: Quantized) -> Tensor:
    """Returns `grad @ weight` in float32, for an incoming gradient [M, N] and a weight [N, K]."""
    turned, factors = turn_weight(weight)
    block, dtype = (1, turned.block[1]), activation_dtype(weight.qdata.dtype)
    rows = quantize(grad if factors is None else grad.float() * factors, block, dtype)
    return linear(dequantize(*rows, block, torch.float32), *turned, None)


def weight_gradient(grad: Tensor, x: Tensor, weight_dtype: torch.dtype) -> Tensor:
    """Returns `grad.T @ x` in float32, for an incoming gradient [M, N] and an input [M, K]."""
    left, right = (quantize_columns(operand, activation_dtype(weight_dtype)) for operand in (grad, x))
    rows = dequantize(left.columns, left.column_scale, ROW, torch.float32)
    return linear(rows, right.columns, right.column_scale, ROW, None)
