"""Rounds matrices to fp8 and back, and chooses their scales.

Matrices are [N, K] and are walked a few rows at a time, so scratch memory does not grow with them.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from float8.recipe import FORMATS, WHOLE, Block, count_blocks, grid_shape

# Keeps zero and tiny blocks from dividing by zero. Its reciprocal is finite too.
SMALLEST_SCALE = 2.0**-126

# Rounds a chunk of float32 values to fp8. The integer is the index of the chunk's first element in its matrix.
Rounding = Callable[[Tensor, torch.dtype, int], Tensor]


def row_chunks(matrix: Tensor) -> Iterator[slice]:
    # A CPU wants a chunk to stay in its cache; an accelerator wants few launches.
    elements = 2**18 if matrix.is_cpu else 2**20
    rows, columns = matrix.shape
    step = max(1, elements // max(1, columns))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def decode(qdata: Tensor) -> Tensor:
    """Casts fp8 to float32 by way of float16's bits. That beats torch's cast on a CPU, and MPS has no cast."""
    codes = qdata.view(torch.int8).to(torch.int16)
    if qdata.dtype == torch.float8_e5m2:
        return (codes << 8).view(torch.float16).float()
    bits = (codes << 7) & ~0x4000
    if qdata.dtype == torch.float8_e4m3fn:
        bits |= (bits + 0x80) & 0x4000  # only the NaN code carries into the exponent's top bit
    else:
        bits.masked_fill_(codes == -128, 0x7E00)
    return bits.view(torch.float16).float().mul_(2.0 ** (15 - FORMATS[qdata.dtype].exponent_bias))


def round_nearest(values: Tensor, dtype: torch.dtype, first_index: int = 0) -> Tensor:
    """Rounds to nearest even and saturates. What torch's cast does on overflow depends on its version."""
    largest = FORMATS[dtype].largest
    values = values.clamp(-largest, largest)
    if values.is_mps:
        return values.cpu().to(dtype).view(torch.uint8).to(values.device).view(dtype)
    return values.to(dtype)


def block_indices(rows: slice, block_size: int, device: torch.device) -> Tensor:
    indices = torch.arange(rows.start, rows.stop, device=device)
    return indices.zero_() if block_size == WHOLE else indices // block_size


def scales_of_rows(scale: Tensor, block: Block, rows: slice, columns: int) -> Tensor:
    """Returns the scales of `matrix[rows]`, in a shape that broadcasts against it."""
    if block[0] == 1:
        scale = scale[rows]
    elif scale.shape[0] > 1:
        scale = scale[block_indices(rows, block[0], scale.device)]
    if scale.shape[1] != 1:
        scale = scale.repeat_interleave(block[1], dim=1)[:, :columns]
    return scale


def block_amax(matrix: Tensor, block: Block, read_rows: Callable[[slice], Tensor] | None = None) -> Tensor:
    """Returns each block's largest magnitude, or inf if it holds a NaN. `read_rows` can stand in for the matrix."""
    amax = torch.zeros(grid_shape(matrix.shape, block), dtype=torch.float32, device=matrix.device)
    if matrix.numel() == 0:
        return amax
    columns = matrix.shape[1]
    width = min(block[1] or columns, columns)
    groups = count_blocks(columns, width)
    for rows in row_chunks(matrix):
        magnitudes = (read_rows(rows) if read_rows else matrix[rows]).float().abs()
        if columns % width:
            magnitudes = torch.nn.functional.pad(magnitudes, (0, groups * width - columns))
        row_amax = magnitudes.unflatten(1, (groups, width)).amax(2).nan_to_num_(math.inf, math.inf)
        owners = block_indices(rows, block[0], matrix.device)[:, None].expand_as(row_amax)
        amax.scatter_reduce_(0, owners, row_amax, "amax")
    return amax


def scale_for(amax: Tensor, dtype: torch.dtype, amax_min: float = 0.0, amax_max: float = math.inf) -> Tensor:
    """Returns the scale that maps amax to the format's largest value.

    Bounds never hide a non-finite amax: it gives NaN.
    """
    # On CUDA, dividing by a Python number multiplies by its reciprocal, which rounds differently.
    scale = amax.clamp(amax_min, amax_max) / torch.full_like(amax, FORMATS[dtype].largest)
    return scale.clamp_(min=SMALLEST_SCALE).masked_fill_(~amax.isfinite(), math.nan)


def grown_scale(scale: Tensor, amax: Tensor, dtype: torch.dtype) -> Tensor:
    """Keeps each scale that still covers its block, since a new scale rounds every value in the block again."""
    covers = (amax <= scale * FORMATS[dtype].largest) & (scale >= SMALLEST_SCALE)
    return torch.where(covers, scale, scale_for(amax, dtype))


def refitted_scale(scale: Tensor, amax: Tensor, dtype: torch.dtype) -> Tensor:
    """Moves each scale that is too small or far too large by a power of two, which rounds nothing again."""
    tight, largest = scale_for(amax, dtype), FORMATS[dtype].largest
    near_tight = (scale.view(torch.int32) & 0x7FFFFF | tight.view(torch.int32) & 0x7F800000).view(torch.float32)
    shrunk = torch.where(amax > 0, torch.minimum(scale, 2 * near_tight), scale)
    grown = torch.where(amax <= near_tight * largest, near_tight, 2 * near_tight)
    refitted = torch.where(amax <= scale * largest, shrunk, grown)
    # A block of zeros has no values to keep.
    return torch.where((scale > SMALLEST_SCALE) & amax.isfinite(), refitted, tight)


def encode(
    matrix: Tensor,
    scale: Tensor,
    block: Block,
    dtype: torch.dtype,
    rounding: Rounding = round_nearest,
    read_rows: Callable[[slice], Tensor] | None = None,
) -> Tensor:
    """Returns `matrix / scale` in fp8. Finite values saturate; the others become NaN."""
    codes = torch.empty(matrix.shape, dtype=torch.uint8, device=matrix.device)
    columns = matrix.shape[1]
    for rows in row_chunks(matrix):
        values = (read_rows(rows) if read_rows else matrix[rows]).float()
        scaled = (values / scales_of_rows(scale, block, rows, columns)).masked_fill_(values.isinf(), math.nan)
        codes[rows] = rounding(scaled, dtype, rows.start * columns).view(torch.uint8)
    return codes.view(dtype)


def quantize(
    matrix: Tensor,
    block: Block,
    dtype: torch.dtype,
    amax_min: float = 0.0,
    amax_max: float = math.inf,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns fp8 data, rounded to nearest, and its scales: the given ones, or else those that fit each block."""
    if scale is None:
        scale = scale_for(block_amax(matrix, block), dtype, amax_min, amax_max)
    return encode(matrix, scale, block, dtype), scale


def dequantize_rows(qdata: Tensor, scale: Tensor, block: Block, rows: slice, dtype: torch.dtype) -> Tensor:
    """Returns `qdata[rows] * scale`, in float32 unless `dtype` is wider."""
    values = decode(qdata[rows]).to(torch.promote_types(dtype, torch.float32))
    return values.mul_(scales_of_rows(scale, block, rows, qdata.shape[1]))


def dequantize(qdata: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    dense = torch.empty(qdata.shape, dtype=dtype, device=qdata.device)
    for rows in row_chunks(qdata):
        dense[rows] = dequantize_rows(qdata, scale, block, rows, dtype)
    return dense
