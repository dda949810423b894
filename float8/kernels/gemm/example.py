"""The random product on which a kernel proves itself."""

import math
from typing import Any

import torch
from torch import Tensor

from float8 import reference
from float8.kernels.gemm.kernel import MatmulKernel
from float8.kernels.gemm.mxfp8 import MX
from float8.kernels.gemm.problem import Matmul, Operands
from float8.recipe import FORMATS, Quantized, count_blocks, grid_shape

_TILE_ROWS = 128


def random_product(kernel: MatmulKernel, p: Matmul) -> tuple[Operands, list[Tensor]]:
    """Returns random operands, and the reference's result. They draw nothing from the user's random numbers."""
    device = p.device.handle
    generator = torch.Generator(device).manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=device).uniform_(low, high, generator=generator)

    # Codes of either sign from the whole finite range but its top.
    codes = (uniform(0, 120, p.groups, p.n, p.k).char() - 128 * (uniform(0, 2, p.n, p.k) < 1).char()).clamp(min=-127)
    qdata = (codes.mT.contiguous().mT if p.weight.strides[1] != 1 else codes).view(p.weight.dtype)
    scale = uniform(1, 2, *grid_shape(qdata.shape, p.block)) / FORMATS[p.weight.dtype].largest
    x = uniform(-1, 1, p.m, p.k) * uniform(1, 2, p.m, 1) / math.sqrt(p.k)
    if p.has_block_scales:  # Otherwise all groups of a row would get nearly one scale, and any would do for another.
        x /= 1 + torch.arange(p.k, device=device) // p.block[1] % 3 / 2
    x = x.to(p.dtype)
    if p.block[1] == MX[1]:
        _cut_some_to_powers_of_two(scale, p.block[0])
    if kernel.arithmetic.is_mxfp8:  # Such an x loses nothing to its rounding.
        x = (x * 1024).to(torch.float8_e4m3fn).to(p.dtype) / 1024
    bias = uniform(-0.1, 0.1, p.groups, p.n).to(p.dtype) if p.weight.has_bias else None
    input_scale = uniform(1, 2, p.groups, 1, 1) / (100 * math.sqrt(p.k)) if p.activations == "static" else None

    def own(stack: Tensor | None, group: int) -> Any:
        return None if stack is None else stack[group]

    def rounded(rows: Tensor, group: int) -> Quantized:
        return reference.quantize_activations(rows, p.block, p.weight.dtype, own(input_scale, group), p.activation_cap)

    size, expected = count_blocks(p.m, p.groups), []
    for group, rows in enumerate(x.split(size)):
        if kernel.multiplies_fp8 or p.must_quantize_activations:
            rows = reference.dequantize(*rounded(rows, group), torch.float32)
        expected.append(reference.linear(rows, qdata[group], scale[group], p.block, own(bias, group)).float())

    operands = Operands(rounded(x, 0) if p.x_is_fp8 else x, (Quantized(qdata, scale, p.block),), (bias,), input_scale)
    if p.grouping == "ids":
        operands = operands._replace(ids=torch.arange(p.m, device=device)[:, None] // size)
    elif p.grouping:
        operands = operands._replace(offsets=(size * torch.arange(1, p.groups + 1, device=device)).clamp(max=p.m).int())
    else:
        operands = Operands(operands.x, (Quantized(qdata[0], scale[0], p.block),), (own(bias, 0),), own(input_scale, 0))
    return operands, [torch.cat(expected).view(p.out_shape)]


def _cut_some_to_powers_of_two(scale: Tensor, block_rows: int) -> None:
    """Makes one tile's scales powers of two, which may reach other code than the rest."""
    tile_rows = count_blocks(_TILE_ROWS, block_rows)
    has_other_tiles = scale.shape[1] > tile_rows
    some = scale[:, :tile_rows] if has_other_tiles else scale[..., : scale.shape[2] // 2]
    some.view(torch.int32).bitwise_and_(0x7F800000)
