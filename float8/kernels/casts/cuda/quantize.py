"""quantize.cu: per row, per group within a row, or with one stored scale."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from float8.kernels.kernel import Kernel
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.kernels.runtime.device import Device, describe
from float8.quantized import Quantized
from float8.recipe import WHOLE, Block, count_blocks
from float8.routing import Activation

_GROUP_BYTES = 512 * 256  # what a block of threads holds in registers
_STORED_SCALE_WIDTH = 1024


class Job(NamedTuple):
    """A matrix whose rows are contiguous, and what becomes of it."""

    device: Device
    rows: int
    columns: int
    row_stride: int
    is_aligned: bool  # it starts on a 16-byte boundary
    dense: torch.dtype
    fp8: torch.dtype
    block: Block
    has_stored_scale: bool  # one for all, or one for each row
    activation: Activation = Activation()  # gives the values to quantize, of which a row has `columns`

    @property
    def width(self) -> int:
        """Of a group."""
        return min(self.columns, _STORED_SCALE_WIDTH if self.has_stored_scale else self.block[1] or self.columns)

    @property
    def team_shape(self) -> tuple[int, int]:
        """The threads that share a group, and the vectors of eight that each holds."""
        vectors = count_blocks(self.width, 8)
        team = min(512, 1 << (count_blocks(vectors, 2 if vectors <= 32 else 4) - 1).bit_length())
        return team, count_blocks(vectors, team)


def _job_of(x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None) -> Job:
    layout = len(x), x.shape[1], x.stride(0), x.data_ptr() % 16 == 0
    return Job(describe(x.device), *layout, x.dtype, dtype, block, scale is not None)


def job_refusal(job: Job) -> str | None:
    if reason := compiler.refusal(job.device, job.dense):
        return reason
    if job.block not in ((WHOLE, WHOLE), (1, WHOLE)) if job.has_stored_scale else job.block[0] != 1:
        return "needs groups that lie within one row, or stored scales for whole rows"
    groups = job.rows * count_blocks(job.columns, job.width)
    if not (job.columns and 0 < groups < 2**31 and job.width * job.dense.itemsize <= _GROUP_BYTES):
        return f"takes between 1 and 2^31 groups, each of at most {_GROUP_BYTES} bytes"
    return None


def refusal(x: Tensor, block: Block, dtype: torch.dtype, scale: Tensor | None) -> str | None:
    reason = compiler.refusal(describe(x.device)) or job_refusal(_job_of(x, block, dtype, scale))
    is_contiguous = x.stride(1) == 1 and (scale is None or scale.is_contiguous())
    return reason or (None if is_contiguous else "needs rows, and stored scales, that are contiguous")


def variant(job: Job) -> compiler.Variant:
    team, vectors = job.team_shape
    is_aligned = job.is_aligned and (job.columns | job.width | job.row_stride) % 8 == 0
    macros = {"TEAM": team, "VECTORS": vectors, "STORED_SCALE": job.has_stored_scale, "ALIGNED": is_aligned}
    function, gated = job.activation
    return compiler.variant("quantize", DENSE=job.dense, FP8=job.fp8, ACTIVATION=function, GATED=gated, **macros)


@functools.lru_cache(maxsize=4096)
def plan(job: Job, amax_min: float, amax_max: float) -> Callable[[Tensor, Tensor | None], Quantized]:
    """The function that takes the matrix and its stored scale, if it has one."""
    shape, grid = (job.rows, job.columns), (job.rows, count_blocks(job.columns, job.width))
    grid_strides = 1, job.rows if grid[1] > 1 else 1  # column-major, as cuBLAS wants the scales of activation groups
    team, block = job.team_shape[0], job.block
    threads = max(team, 128)
    launch = Launch(variant(job), job.device, count_blocks(math.prod(grid), threads // team), threads)
    pack = compiler.struct_of("quantize.cu").packer(
        x_stride=job.row_stride,
        columns=job.columns,
        scale_row_stride=0 if block == (WHOLE, WHOLE) else grid_strides[0],
        scale_group_stride=grid_strides[1],
        groups=math.prod(grid),
        groups_per_row=grid[1],
        width=job.width,
        amax_min=amax_min,
        amax_max=amax_max,
    )
    new_qdata, new_scale = (
        allocator(job.device, shape, job.fp8),
        allocator(job.device, grid, torch.float32, grid_strides),
    )

    def run(x: Tensor, scale: Tensor | None) -> Quantized:
        qdata, scale = new_qdata(), new_scale() if scale is None else scale
        launch(pack(x=x.data_ptr(), codes=qdata.data_ptr(), scale=scale.data_ptr()))
        return Quantized(qdata, scale, block)

    return run


def quantize(
    x: Tensor,
    block: Block,
    dtype: torch.dtype,
    amax_min: float = 0.0,
    amax_max: float = math.inf,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return plan(_job_of(x, block, dtype, scale), amax_min, amax_max)(x, scale)[:2]


def _activating_job(x: Tensor, activation: Activation, block: Block, dtype: torch.dtype) -> Job:
    return _job_of(x, block, dtype, None)._replace(columns=x.shape[1] >> activation.gated, activation=activation)


def activate_quantize(
    x: Tensor, activation: Activation, block: Block, dtype: torch.dtype, cap: float
) -> tuple[Tensor, Tensor]:
    return plan(_activating_job(x, activation, block, dtype), 0.0, cap)(x, None)[:2]


KERNEL = Kernel("cuda_quantize", refusal, quantize)
ACTIVATING = Kernel(
    "cuda_activate_quantize", lambda *job: job_refusal(_activating_job(*job[:-1])), activate_quantize, is_exact=False
)
