"""Launches quantize.cu: per row, per group within a row, or with one stored scale."""

import functools
import math
import struct

import torch
from torch import Tensor

from float8.kernels.cuda import compiler
from float8.kernels.cuda.runtime import Launch
from float8.kernels.entry import Entry, describe
from float8.recipe import WHOLE, Block, count_blocks

_GROUP_BYTES = 512 * 256  # what a block of threads holds in registers
_STORED_SCALE_WIDTH = 1024
_ARGUMENTS = struct.Struct("3P 4q 3I 2f")


def _group_width(x: Tensor, block: Block, scale: Tensor | None) -> int:
    return min(x.shape[1], (block[1] or x.shape[1]) if scale is None else _STORED_SCALE_WIDTH)


def holds_group(width: int, dtype: torch.dtype) -> bool:
    return width * dtype.itemsize <= _GROUP_BYTES


def refusal(x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None) -> str | None:
    if reason := compiler.refusal(describe(x.device), x.dtype):
        return reason
    if x.numel() == 0 or x.stride(1) != 1:
        return "needs rows that are contiguous and not empty"
    if block[0] != 1 if scale is None else block != (WHOLE, WHOLE):
        return "needs groups that lie within one row, or one stored scale"
    width = _group_width(x, block, scale)
    if not holds_group(width, x.dtype) or len(x) * count_blocks(x.shape[1], width) >= 2**31:
        return f"takes under 2^31 groups, each of at most {_GROUP_BYTES} bytes"
    return None


def team_shape(width: int) -> tuple[int, int]:
    """The threads that share a group, and the vectors of eight that each holds."""
    vectors = count_blocks(width, 8)
    per_thread = 2 if vectors <= 32 else 4
    team = min(512, 1 << (count_blocks(vectors, per_thread) - 1).bit_length())
    return team, count_blocks(vectors, team)


def variant(dense: torch.dtype, fp8: torch.dtype, width: int, stored_scale: bool, aligned: bool) -> compiler.Variant:
    team, vectors = team_shape(width)
    return compiler.variant(
        "quantize", DENSE=dense, FP8=fp8, TEAM=team, VECTORS=vectors, STORED_SCALE=stored_scale, ALIGNED=aligned
    )


@functools.lru_cache(maxsize=4096)
def _prepare(
    device: torch.device, groups: int, dense: torch.dtype, fp8: torch.dtype, width: int, stored: bool, aligned: bool
) -> Launch:
    team = team_shape(width)[0]
    threads = max(team, 128)
    blocks = count_blocks(groups, threads // team)
    return Launch(variant(dense, fp8, width, stored, aligned), describe(device), _ARGUMENTS, blocks, threads)


def quantize(
    x: Tensor,
    block: Block,
    dtype: torch.dtype,
    amax_min: float = 0.0,
    amax_max: float = math.inf,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape
    width = _group_width(x, block, scale)
    groups_per_row = count_blocks(columns, width)
    groups = rows * groups_per_row
    aligned = x.data_ptr() % 16 == 0 and (columns | width | x.stride(0)) % 8 == 0
    launch = _prepare(x.device, groups, x.dtype, dtype, width, scale is not None, aligned)

    qdata = x.new_empty((rows, columns), dtype=dtype)
    if scale is None:  # column-major, as cuBLAS wants the scales of activation groups
        scale = x.new_empty_strided((rows, groups_per_row), (1, rows if groups_per_row > 1 else 1), dtype=torch.float32)
    addresses = (x.data_ptr(), qdata.data_ptr(), scale.data_ptr())
    launch(*addresses, x.stride(0), columns, *scale.stride(), groups, groups_per_row, width, amax_min, amax_max)
    return qdata, scale


ENTRY = Entry("cuda_quantize", refusal, quantize)
