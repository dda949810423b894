"""Launches quantize.cu, which has a scale for each row or each group within a row, or else stored scales."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8.kernels.casts.problems import Quantize
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.recipe import WHOLE, count_blocks
from float8.reference.routing import Activation

_GROUP_BYTES = 512 * 256  # what a block of threads holds in registers
_STORED_SCALE_WIDTH = 1024
_NO_ACTIVATION = Activation()


def _group_width(p: Quantize) -> int:
    columns = p.x.shape[1]
    return min(columns, _STORED_SCALE_WIDTH if p.scale else p.block[1] or columns)


def _grid(p: Quantize) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the scales' shape and strides.

    They are column-major, as cuBLAS wants those of activation groups, and each column is aligned for TMA.
    """
    rows, groups_per_row = p.x.shape[0], count_blocks(p.x.shape[1], _group_width(p))
    return (rows, groups_per_row), (1, 4 * count_blocks(rows, 4) if groups_per_row > 1 else 1)


def team_size(vectors: int) -> int:
    """Returns how many threads share a group of so many vectors of eight."""
    return min(512, 1 << (count_blocks(vectors, 2 if vectors <= 32 else 4) - 1).bit_length())


def refusal(p: Quantize) -> str | None:
    if reason := compiler.refusal(p.x.device, p.x.dtype):
        return reason
    if p.block not in ((WHOLE, WHOLE), (1, WHOLE)) if p.scale else p.block[0] != 1:
        return "needs groups that lie within one row, or stored scales for whole rows"
    (rows, columns), width = p.x.shape, _group_width(p)
    if not (0 < rows * count_blocks(columns, max(width, 1)) < 2**31 and width * p.x.dtype.itemsize <= _GROUP_BYTES):
        return f"takes between 1 and 2^31 groups, each of at most {_GROUP_BYTES} bytes"
    is_contiguous = p.x.strides[1] == 1 and (not p.scale or p.scale.numel() == 1 or p.scale.strides[0] == 1)
    return None if is_contiguous else "needs rows, and stored scales, that are contiguous"


def _plan_launch(p: Quantize, activation: Activation, is_round_trip: bool) -> Callable[[Tensor, Tensor, int], None]:
    """Returns a function of x, the result, and the scales' address."""
    (rows, columns), (stride, _), dense, device, is_aligned = p.x
    width = _group_width(p)
    vectors, groups_per_row = count_blocks(width, 8), count_blocks(columns, width)
    team = team_size(vectors)
    variant = compiler.variant(
        "quantize",
        DENSE=dense,
        FP8=p.dtype,
        ACTIVATION=activation.function,
        GATED=activation.gated,
        TEAM=team,
        VECTORS=count_blocks(vectors, team),
        STORED_SCALE=p.scale is not None,
        ROUND_TRIP=is_round_trip,
        ALIGNED=is_aligned and (columns | width | stride) % 8 == 0,
    )
    threads = max(team, 128)
    launch = Launch(variant, device, count_blocks(rows * groups_per_row, threads // team), threads)
    _, grid_strides = _grid(p)
    pack = compiler.struct_of("quantize.cu").packer(
        x_stride=stride,
        columns=columns,
        scale_row_stride=0 if p.block == (WHOLE, WHOLE) else grid_strides[0],
        scale_group_stride=grid_strides[1],
        groups=rows * groups_per_row,
        groups_per_row=groups_per_row,
        width=width,
        amax_min=p.amax_min,
        amax_max=p.amax_max,
    )
    return lambda x, out, scale: launch(pack(x=x.data_ptr(), out=out.data_ptr(), scale=scale))


def plan(p: Quantize, activation: Activation = _NO_ACTIVATION) -> Run:
    """Plans to quantize what the activation makes of x, which has the shape that `p` gives for x."""
    launch, has_stored_scale = _plan_launch(p, activation, is_round_trip=False), p.scale is not None
    grid_shape, grid_strides = _grid(p)
    new_qdata = allocator(p.x.device, p.x.shape, p.dtype)
    new_scale = allocator(p.x.device, grid_shape, torch.float32, grid_strides)

    def run(call: Any) -> tuple[Tensor, Tensor]:
        qdata, scale = new_qdata(), call.scale if has_stored_scale else new_scale()
        launch(call.x, qdata, scale.data_ptr())
        return qdata, scale

    return run


def plan_round_trip(p: Quantize) -> Run:
    launch, allocate = _plan_launch(p, _NO_ACTIVATION, is_round_trip=True), allocator(p.x.device, p.x.shape, p.x.dtype)

    def run(call: Any) -> Tensor:
        launch(call.x, out := allocate(), 0 if call.scale is None else call.scale.data_ptr())
        return out

    return run


KERNEL = Kernel("cuda_quantize", refusal, plan)
ROUND_TRIP = Kernel("cuda_round_trip", refusal, plan_round_trip)
