"""mma_gemm.cu: 16-bit or fp8 activations times an fp8 weight, on any GPU from sm80 on."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from float8.kernels import kernel
from float8.kernels.gemm import costs
from float8.kernels.gemm.cuda import matmul
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.recipe import count_blocks

CHUNK = 64  # of mma.cuh
MOST_SHARED_BYTES = 99 * 1024  # all that a block can have on an RTX
_MOST_STAGES = 6
_L2_BYTES_PER_CYCLE = 64
_BEST_SHARE = 0.85  # of the instruction's rate: no tiling has been timed at more
_FINDING_GROUPS = 4  # microseconds: no load can start before the offsets are read


class Costs(NamedTuple):
    """In cycles of a multiprocessor unless they say otherwise. benchmarks/portable.py fitted them to an H200.

    It emulates fp8 `mma`, so on GPUs that do not, a product in fp8 is cheaper than these say.
    """

    start_microseconds: float
    tile: float
    step: float  # its latency, which resident blocks hide from each other
    kilobyte: float  # what copying adds to that, if it stalls the warps that multiply
    load_latency: float  # which the stages in flight share
    weight_tile: float  # to read and widen 16 rows of a chunk
    x_tile: float  # to read 8 rows of a chunk
    tile_pair: float  # to issue their product
    scaling: float  # what scales along k add: to a weight tile for 16-bit x, and to a pair for fp8


MIXED_COSTS = Costs(
    start_microseconds=0.667,
    tile=3340,
    step=35.3,
    kilobyte=11.7,
    load_latency=411,
    weight_tile=25.4,
    x_tile=0.00553,
    tile_pair=4.18,
    scaling=19.0,
)
FP8_COSTS = Costs(
    start_microseconds=1.3,
    tile=2400,
    step=159,
    kilobyte=8.46,
    load_latency=411,
    weight_tile=6.69,
    x_tile=6.78,
    tile_pair=6.33,
    scaling=2.39,
)


@dataclass(frozen=True)
class Tiling(kernel.Tiling):
    """The macros of mma_gemm.cu by these names."""

    x_is_fp8: bool
    tiles: int
    x_tiles: int
    row_warps: int
    x_warps: int
    k_warps: int
    resident: int = 1  # where the shared memory has room
    run: int = CHUNK
    load_warps: int = 0
    held_tiles: int = 0
    wide_stages: bool = False

    @property
    def mma_warps(self) -> int:
        return self.row_warps * self.x_warps * self.k_warps

    @property
    def shape(self) -> tuple[int, int, int]:
        return 8 * self.x_tiles * self.x_warps, 16 * self.tiles * self.row_warps, self.run * self.k_warps

    @property
    def kind(self) -> Hashable:
        return (self.run, self.load_warps) if self.load_warps else (self.k_warps, self.wide_stages)

    def fits(self, p: Matmul) -> bool:
        """Whether there are registers enough. Widening takes more before sm89, and so do block scales in groups."""
        generation, has_grids = p.device.capability // 10, bool(p.grouping) and p.has_block_scales
        if self.x_is_fp8:
            return not has_grids or self.x_tiles <= 4 or (generation != 10 and (generation != 9 or self.resident == 1))
        if self.load_warps:
            return p.device.capability >= 89 or self.tiles * self.x_tiles * self.mma_warps <= 128
        return not (has_grids and self.wide_stages)

    def scale_rows(self, p: Matmul) -> int:
        rows = math.gcd(p.block[0], 16 * self.tiles)
        return rows if p.has_block_scales and rows % 16 == 0 else 1

    def stage_bytes(self, p: Matmul) -> int:
        x_rows, rows, step = self.shape
        values = step * (rows * (2 if self.wide_stages else 1) + x_rows * (1 if self.x_is_fp8 else 2))
        if self.wide_stages or not p.has_block_scales:
            return values
        scales = self.k_warps * (rows // self.scale_rows(p) + x_rows * self.x_is_fp8)
        return values + 128 * count_blocks(4 * scales, 128)

    def pipeline(self, p: Matmul) -> tuple[int, int, int]:
        """The resident blocks, and each one's stages and shared memory. Fewer stay if three stages would not fit."""
        x_rows, rows, _ = self.shape
        for resident in range(self.resident, 0, -1):
            room = min(MOST_SHARED_BYTES, compiler.shared_bytes_per_block(p.device, resident))
            if (stages := (room - 8 * rows - 4 * x_rows - 32) // self.stage_bytes(p)) >= 3:
                break
        return resident, min(stages, _MOST_STAGES), room

    def microseconds(self, p: Matmul, c: Costs | None = None) -> float:
        c = c or (FP8_COSTS if self.x_is_fp8 else MIXED_COSTS)
        (x_rows, rows, step), (resident, stages, _), device = self.shape, self.pipeline(p), p.device
        all_blocks = p.count_row_tiles(x_rows) * count_blocks(p.n, rows)
        blocks = math.ceil(all_blocks / device.multiprocessors)  # on the busiest
        waves, steps = count_blocks(blocks, resident), count_blocks(p.k, step)

        pair = c.tile_pair + c.scaling * (p.has_block_scales and self.x_is_fp8)
        weight_tile = c.weight_tile + c.scaling * (p.has_block_scales and not self.x_is_fp8)
        weight_tiles = self.tiles / self.x_warps if self.wide_stages else self.tiles  # that a warp widens
        each_warp = weight_tiles * weight_tile + (self.tiles * pair + c.x_tile) * self.x_tiles
        issuing = self.mma_warps * each_warp * self.run / CHUNK
        multiplying = x_rows * rows * step / _BEST_SHARE / (device.rates.fp8_mma if self.x_is_fp8 else device.rates.mma)
        busy = blocks * costs.soft_max(multiplying, issuing, self.stage_bytes(p) / _L2_BYTES_PER_CYCLE)
        copying = 0 if self.load_warps or self.wide_stages else c.kilobyte * self.stage_bytes(p) / 1024
        stalled = waves * (c.step + copying) / min(resident, blocks)
        each_step = costs.soft_max(busy + stalled, waves * c.load_latency / (stages - 1))
        cycles = steps * each_step + waves * c.tile
        loading = costs.moving(p, p.active_groups * p.n * p.k + 2 * p.m * p.n)
        starting = c.start_microseconds + _FINDING_GROUPS * bool(p.grouping)
        return starting + costs.soft_max(cycles / device.megahertz, loading)


_MIXED_TILINGS = [
    Tiling(False, 2, 4, 2, 1, 2, resident=3),
    Tiling(False, 2, 8, 2, 1, 4, run=32, load_warps=4, held_tiles=3),
    Tiling(False, 3, 8, 2, 1, 4, run=32, load_warps=4, held_tiles=2),
    Tiling(False, 2, 8, 4, 1, 2, load_warps=4, held_tiles=4),
    Tiling(False, 2, 16, 4, 1, 1, load_warps=4, held_tiles=6),
    Tiling(False, 2, 16, 4, 1, 1, resident=2),
    Tiling(False, 4, 8, 2, 4, 1, wide_stages=True),
]
_FP8_SHAPES = (2, 8, 4, 2, 1), (2, 8, 4, 1, 1, 2), (2, 8, 2, 1, 4), (2, 4, 2, 1, 2, 3), (1, 4, 2, 1, 4, 2)
TILINGS = {False: _MIXED_TILINGS, True: [Tiling(True, *shape) for shape in _FP8_SHAPES]}


def choose_tiling(x_is_fp8: bool, p: Matmul) -> Tiling:
    return min((t for t in TILINGS[x_is_fp8] if t.fits(p)), key=lambda tiling: tiling.microseconds(p))


def microseconds(x_is_fp8: bool, p: Matmul) -> float:
    if p.rows_per_group <= costs.MOSTLY_EMPTY_ROWS:
        return kernel.NO_ESTIMATE
    return choose_tiling(x_is_fp8, p).microseconds(p) + (costs.quantizing(p) if x_is_fp8 else 0)


def refusal(x_is_fp8: bool, p: Matmul) -> str | None:
    mode_refusal = kernel.fp8_cores_refusal if x_is_fp8 else kernel.weight_only_refusal
    if reason := compiler.refusal(p.device) or mode_refusal(p):
        return reason
    if x_is_fp8 and p.activations == "auto" and p.device.rates.fp8_mma <= p.device.rates.mma:
        return "this GPU emulates mma.sync in fp8, so quantizing activations does not pay"
    if p.n % 2 or p.k % 16:
        return f"needs N to be even and K a multiple of 16, not {p.n} and {p.k}"
    row_stride, column_stride = p.weight.strides
    if column_stride != 1 or (row_stride | p.weight.group_stride) % 16 or not p.weight.is_aligned:
        return "needs each row of the weight to be contiguous and to start on a 16-byte boundary"
    if row_stride >= 2**32:
        return "needs the weight's rows to be less than 4 GiB apart"
    if p.has_block_scales and p.block[1] % CHUNK:
        return f"needs blocks to be a multiple of {CHUNK} wide, not {p.block[1]}"
    return matmul.refusal(p)


def variant(x_is_fp8: bool, p: Matmul, tiling: Tiling | None = None) -> compiler.Variant:
    tiling = tiling or choose_tiling(x_is_fp8, p)
    resident, stages, shared_bytes = tiling.pipeline(p)
    macros = {name.upper(): value for name, value in vars(tiling).items()} | {"RESIDENT": resident, "STAGES": stages}
    return matmul.variant("mma_gemm", p, SHARED_BYTES=shared_bytes, SCALE_ROWS=tiling.scale_rows(p), **macros)


def _plan(t: Tiling, p: Matmul) -> Multiply:
    (x_rows, rows, _), (_, _, shared_bytes) = t.shape, t.pipeline(p)
    blocks = matmul.most_row_tiles(p, x_rows) * count_blocks(p.n, rows)
    launch = Launch(variant(t.x_is_fp8, p, t), p.device, blocks, 32 * (t.mma_warps + t.load_warps), shared_bytes)
    strides = {"weight_stride": p.weight.strides[0], "weight_group_stride": p.weight.group_stride}
    pack, allocate = matmul.packer("mma_gemm.cu", "Arguments", p, **strides), allocator(p.device, p.out_shape, p.dtype)
    static_strides = (bool(p.grouping), 0) if p.activations == "static" else None

    def multiply(operands: Operands) -> list[Tensor]:
        x, (weight,) = operands.x, operands.weights
        out = allocate()
        row_stride, column_stride = (static_strides or x.scale.stride()) if t.x_is_fp8 else (0, 0)
        arguments = pack(
            x=(x.qdata if t.x_is_fp8 else x).data_ptr(),
            x_scale=x.scale.data_ptr() if t.x_is_fp8 else 0,
            x_scale_row_stride=row_stride,
            x_scale_column_stride=column_stride,
            weight=weight.qdata.data_ptr(),
            **matmul.addresses(operands, weight.scale, out),
        )
        launch(arguments)
        return [out]

    return multiply


def _kernel(name: str, x_is_fp8: bool) -> kernel.MatmulKernel:
    return kernel.MatmulKernel(
        name,
        functools.partial(refusal, x_is_fp8),
        lambda p, tiling=None: _plan(tiling or choose_tiling(x_is_fp8, p), p),
        arithmetic=kernel.Arithmetic(fp8_run=CHUNK if x_is_fp8 else 0, rounds_blocks=not x_is_fp8),
        microseconds=functools.partial(microseconds, x_is_fp8),
        variant=functools.partial(variant, x_is_fp8),
        choose_tiling=functools.partial(choose_tiling, x_is_fp8),
        tilings=TILINGS[x_is_fp8],
        n_multiple=2,
        instruction=rf"mma\.sync\.aligned\.m16n8k{32 if x_is_fp8 else 16}\.row\.col\.f32\.",
    )


FP8, MIXED = _kernel("cuda_mma_gemm", True), _kernel("cuda_mma_mixed_gemm", False)
GROUPED_FP8 = replace(FP8, name="cuda_grouped_mma_gemm", groupings=("offsets",))
GROUPED_MIXED = replace(MIXED, name="cuda_grouped_mma_mixed_gemm", groupings=("offsets",))
