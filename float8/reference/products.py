"""Multiplies activations by an fp8 weight."""

import torch
from torch import Tensor

from float8.recipe import WHOLE, Block, Quantized, activation_dtype
from float8.reference.casts import dequantize_rows, quantize, row_chunks


def quantize_activations(
    x: Tensor, weight_block: Block, weight_dtype: torch.dtype, input_scale: Tensor | None, cap: float
) -> Quantized:
    """Returns x [M, K] in fp8, with one stored scale, or with one for each group as wide as the weight's blocks."""
    block = (1, weight_block[1]) if input_scale is None else (WHOLE, WHOLE)
    return Quantized(*quantize(x, block, activation_dtype(weight_dtype), 0.0, cap, input_scale), block)


def linear(x: Tensor, qdata: Tensor, scale: Tensor, block: Block, bias: Tensor | None) -> Tensor:
    """Returns `x @ (qdata * scale).T + bias` for x [M, K], in float32 unless x is wider. The caller rounds it, once."""
    wide = torch.promote_types(x.dtype, torch.float32)
    x = x.to(wide)
    out = x.new_empty(x.shape[0], qdata.shape[0])
    with torch.autocast(x.device.type, enabled=False):
        for rows in row_chunks(qdata):
            out[:, rows] = x @ dequantize_rows(qdata, scale, block, rows, wide).T
    return out if bias is None else out.add_(bias)
