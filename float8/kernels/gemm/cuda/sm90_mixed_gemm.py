"""sm90_mixed_gemm.cu: 16-bit activations times an fp8 weight on Hopper's tensor cores."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from float8.kernels import kernel
from float8.kernels.gemm.costs import soft_max, weight_bytes
from float8.kernels.gemm.cuda import matmul, sm90
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator, operand_maps
from float8.recipe import count_blocks

MOST_ROWS = 768  # it widens the weight again for each tile of rows, and its estimate is too low for longer runs


class Costs(NamedTuple):
    """In microseconds on an H200. benchmarks/tilings.py fits them."""

    start: float
    wave: float
    step: float  # of one warpgroup, as are the next three
    step_per_row: float
    block_scales: float
    short_blocks: float  # what they add to that
    received_row: float
    latency: float  # of a step, which resident blocks hide from each other
    block_scale_latency: float
    reducing_per_row: float
    weight_byte: float


COSTS = Costs(
    start=0.0423,
    wave=1.95,
    step=0.0766,
    step_per_row=0.00163,
    block_scales=0.0316,
    short_blocks=0.0117,
    received_row=0.00107,
    latency=0.19,
    block_scale_latency=0.0993,
    reducing_per_row=0.00862,
    weight_byte=1.95e-07,
)


@dataclass(frozen=True)
class Tiling(kernel.Tiling):
    """The macros of sm90_mixed_gemm.cu by these names."""

    consumers: int
    x_rows: int
    splits: int = 1
    resident: int = 1

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.x_rows, self.rows, sm90.STEP

    @property
    def kind(self) -> Hashable:
        return self.consumers, self.splits > 1

    def count_tiles(self, p: Matmul) -> int:
        return matmul.most_row_tiles(p, self.x_rows) * count_blocks(p.n, self.rows)

    def grouped_microseconds(self, p: Matmul, costs: sm90.GroupedCosts) -> float:
        l2_bytes = sm90.STEP * (2 * self.x_rows + self.rows)
        return costs.microseconds(p, (self.x_rows, self.rows), self.x_rows, self.resident, l2_bytes)

    def microseconds(self, p: Matmul, c: Costs | None = None) -> float:
        if p.grouping:
            return self.grouped_microseconds(p, GROUPED_COSTS)
        c = c or COSTS
        tiles = sm90.tiles_per_multiprocessor(p, self.count_tiles(p), self.splits)
        waves, steps = count_blocks(tiles, self.resident), count_blocks(count_blocks(p.k, sm90.STEP), self.splits)
        crowd = 0.8 * tiles + 0.2 * waves * self.resident  # blocks that start early do not always spread evenly
        scaling = c.block_scales * p.has_block_scales + c.short_blocks * sm90.has_short_blocks(p)
        multiplying = crowd * self.consumers * (c.step + scaling + c.step_per_row * self.x_rows)
        receiving = crowd * c.received_row * (2 * min(self.x_rows, p.m) + self.rows)
        reducing = c.reducing_per_row * crowd * self.consumers * self.x_rows if self.splits > 1 else 0
        latency = waves * (c.latency + c.block_scale_latency * p.has_block_scales)
        summing = soft_max(steps * soft_max(multiplying, receiving, latency), c.weight_byte * weight_bytes(p))
        return c.start + summing + c.wave * waves + reducing


TILINGS = [
    Tiling(1, 32, resident=2),
    *(Tiling(1, x_rows, splits, resident=2) for x_rows in (32, 48, 64) for splits in (2, 4)),
    *(Tiling(1, x_rows, splits) for x_rows, splits in ((64, 2), (80, 1), (80, 2))),
    *(Tiling(2, x_rows, splits) for x_rows in (64, 80, 96, 112, 128) for splits in (1, 2)),
    Tiling(2, 48),
    Tiling(2, 64, 3),
    *(Tiling(3, x_rows, splits) for x_rows, splits in ((48, 2), (64, 1), (64, 2))),
]
GROUPED_TILINGS = [
    *(Tiling(1, x_rows, resident=2) for x_rows in (16, 32)),
    *(Tiling(consumers, x_rows) for consumers in (2, 3) for x_rows in (16, 32, 48, 64)),
    *(Tiling(2, x_rows) for x_rows in (96, 128)),
]
GROUPED_COSTS = sm90.GroupedCosts(
    start=4.88,
    step=0.224,
    step_per_column=0.00149,
    step_per_result=2.53e-05,
    block_scales=1.3,
    tile=0.807,
    tile_per_result=3.6e-05,
    memory_byte=2.2e-07,
    l2_byte=7.92e-09,
)


def choose_tiling(p: Matmul) -> Tiling:
    candidates = sm90.grouped_candidates(p, GROUPED_TILINGS) if p.grouping else TILINGS
    return min(candidates, key=lambda tiling: tiling.microseconds(p))


def refusal(p: Matmul) -> str | None:
    reason = sm90.refusal(p, narrowest_block=32) or kernel.weight_only_refusal(p) or kernel.fp8_cores_refusal(p)
    return reason or (f"takes at most {MOST_ROWS} rows for each weight" if p.rows_per_group > MOST_ROWS else None)


def variant(p: Matmul, tiling: Tiling | None = None) -> compiler.Variant:
    tiling = tiling or choose_tiling(p)
    macros = {name.upper(): value for name, value in vars(tiling).items()}
    macros["SHORT_BLOCKS"] = sm90.has_short_blocks(p)
    macros["SCALE_ORDER"] = "rows_in_fours" if sm90.has_scales_in_fours(p) else "rows"
    shared_bytes = compiler.shared_bytes_per_block(p.device, tiling.resident)
    return matmul.variant("sm90_mixed_gemm", p, SHARED_BYTES=shared_bytes, **macros)


def plan(p: Matmul, tiling: Tiling | None = None) -> Multiply:
    t = tiling or choose_tiling(p)
    blocks = sm90.count_launched_blocks(p, t.count_tiles(p), t.splits, t.splits, t.resident)
    shared_bytes = compiler.shared_bytes_per_block(p.device, t.resident)
    threads = 128 * t.consumers + 32 + sm90.SCALE_THREADS * sm90.has_short_blocks(p)
    launch = Launch(variant(p, t), p.device, blocks, threads, shared_bytes)
    pack = matmul.packer("sm90_mixed_gemm.cu", "Arguments", p, weight_group_rows=sm90.group_rows(p))
    x_layout = p.m, 2 * p.k, 2 * p.k, t.x_rows
    weight_layout = sm90.stacked_rows(p), p.k, p.weight.strides[0], t.rows
    allocate, device = allocator(p.device, p.out_shape, p.dtype), p.device.handle.index
    copies_fours = sm90.has_scales_in_fours(p)

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), _, offsets, _, _ = operands
        out, scale = allocate(), kernel.aligned(scale) if copies_fours else scale
        arguments = pack(  # eager models call this most, so it does without `matmul.addresses`
            x=operand_maps(device, x.data_ptr(), *x_layout),
            weight=operand_maps(device, qdata.data_ptr(), *weight_layout),
            scale=scale.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            out=out.data_ptr(),
            offsets=0 if offsets is None else offsets.data_ptr(),
        )
        launch(arguments)
        return [out]

    return multiply


KERNEL = kernel.MatmulKernel(
    "sm90_mixed_gemm",
    refusal,
    plan,
    arithmetic=kernel.Arithmetic(rounds_blocks=True),
    microseconds=lambda p: choose_tiling(p).microseconds(p),
    variant=variant,
    choose_tiling=choose_tiling,
    tilings=TILINGS,
    layouts=(*kernel.ROW_AND_BLOCK_SCALES, kernel.Layout((1, 32))),
    n_multiple=sm90.N_MULTIPLE,
    instruction=r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.",
)
GROUPED = replace(KERNEL, name="sm90_grouped_mixed_gemm", groupings=("offsets",), tilings=GROUPED_TILINGS)
