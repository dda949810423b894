"""sm90_gemm.cu: fp8 activations times an fp8 weight on Hopper's tensor cores."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from float8.kernels import kernel
from float8.kernels.gemm.costs import soft_max
from float8.kernels.gemm.cuda import matmul, sm90
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator, operand_maps, tensor_map
from float8.recipe import count_blocks


class Costs(NamedTuple):
    """In microseconds on an H200. benchmarks/tilings.py fits them."""

    quantizing: float
    quantized_value: float
    step: float  # its latency, which resident blocks hide from each other
    step_per_column: float
    straddling_step: float  # what it adds if tiles straddle blocks of scales
    step_per_result: float
    short_blocks_per_result: float  # what they add to a step, as do the next two
    loaded_scale: float  # by one warpgroup
    reloaded_scale: float
    weight_byte: float
    row_from_l2: float
    tile: float
    tile_per_result: float
    reducing_per_result: float


COSTS = Costs(
    quantizing=2.3,
    quantized_value=8e-7,
    step=0.07,
    step_per_column=9.6e-4,
    straddling_step=0.04,
    step_per_result=1.7e-5,
    short_blocks_per_result=7.02e-6,
    loaded_scale=2.62e-3,
    reloaded_scale=1.14e-3,
    weight_byte=1.2e-7,
    row_from_l2=6.4e-6,
    tile=0.72,
    tile_per_result=7.2e-5,
    reducing_per_result=7.4e-5,
)


@dataclass(frozen=True)
class Tiling(kernel.Tiling):
    rows: int
    columns: int
    splits: int = 1
    resident: int = 1  # blocks on each multiprocessor
    shares: str | None = None  # the operand that a pair of blocks loads together: "x" or "weight"

    @property
    def consumers(self) -> int:
        return 2 if self.rows == 256 else self.rows // 64

    @property
    def held_scales(self) -> int:
        """With short blocks a thread needs one for every four columns. The largest tiles have no room for all."""
        return self.columns // 4 if self.columns <= 96 or self.rows * self.columns <= 128 * 128 else 8

    def threads(self, p: Matmul) -> int:
        """THREADS of sm90_gemm.cu."""
        is_wide = self.resident * (self.rows // 64 + self.consumers) * self.columns >= 512
        moves_registers = (self.consumers > 1 or p.has_block_scales) and is_wide
        return 128 * self.consumers + (128 if moves_registers else 32 + sm90.SCALE_THREADS * p.has_block_scales)

    @property
    def cluster_size(self) -> int:
        return 2 if self.shares else self.splits

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a cluster's tile."""
        return self.rows << (self.shares == "weight"), self.columns << (self.shares == "x"), sm90.STEP

    @property
    def kind(self) -> Hashable:
        return self.rows, min(self.splits, 3), self.shares

    def fits(self, p: Matmul) -> bool:
        """Three consumers leave too few registers to find groups and to copy a scale for each row."""
        return not (self.rows == 192 and p.grouping and sm90.has_short_blocks(p))

    def count_clusters(self, p: Matmul) -> int:
        rows, columns, _ = self.shape
        return matmul.most_row_tiles(p, rows) * count_blocks(p.n, columns)

    def tiles_per_multiprocessor(self, p: Matmul) -> int:
        return sm90.tiles_per_multiprocessor(p, self.count_clusters(p), self.cluster_size)

    def shared_bytes(self, p: Matmul) -> int:
        """Small tiles leave room for the blocks of quantize.cu, so that each kernel can start while the other runs."""
        room = 8192 if self.rows * self.columns < 128 * 192 else 0
        return compiler.shared_bytes_per_block(p.device, self.resident) - room // self.resident

    def grouped_microseconds(self, p: Matmul, costs: sm90.GroupedCosts) -> float:
        """A warpgroup whose rows lie past its group's end is idle."""
        own_rows, row_tiles = 128 if self.rows == 256 else 64, p.count_row_tiles(self.rows)
        busy_rows = own_rows * p.count_row_tiles(own_rows) / row_tiles
        l2_bytes = sm90.STEP * (self.rows // self.cluster_size + self.columns)
        return costs.microseconds(p, (self.rows, self.columns), busy_rows, self.resident, l2_bytes)

    def microseconds(self, p: Matmul, c: Costs | None = None) -> float:
        """With quantizing x."""
        if p.grouping:  # a mixture quantizes inside steps that it takes anyway
            return 1.5 + 2e-7 * p.m * p.k + self.grouped_microseconds(p, GROUPED_COSTS)
        c = c or COSTS
        waves = count_blocks(self.tiles_per_multiprocessor(p), self.resident)
        steps = count_blocks(count_blocks(p.k, sm90.STEP), self.splits)
        area = self.resident * self.rows * self.columns  # blocks that start early crowd together, even with room
        straddles = p.has_block_scales and self.columns in (96, 160, 192)
        latency = c.step + c.step_per_column * self.columns + c.straddling_step * straddles
        step = soft_max(c.step_per_result * area, latency)
        if sm90.has_short_blocks(p):
            loaded, reloaded = (
                self.consumers * self.held_scales,
                self.rows // 64 * (self.columns // 4 - self.held_scales),
            )
            step += c.short_blocks_per_result * area + self.resident * (
                c.loaded_scale * loaded + c.reloaded_scale * reloaded
            )
        rows_read = p.m * count_blocks(p.n, self.columns) + p.n * count_blocks(p.m, self.rows)
        loading = c.weight_byte * p.n * p.k + c.row_from_l2 * rows_read * self.splits * steps
        reducing = c.reducing_per_result * min(self.rows, p.m) * self.columns if self.splits > 1 else 0
        finishing = waves * (c.tile + reducing + c.tile_per_result * area)
        return c.quantizing + c.quantized_value * p.m * p.k + soft_max(waves * steps * step, loading) + finishing


_UNPAIRED = [
    *(Tiling(64, columns, splits, resident=2) for columns, splits in ((32, 2), (32, 4), (64, 1), (64, 2))),
    *(Tiling(64, columns, splits) for columns in (64, 96) for splits in (1, 2)),
    *(Tiling(rows, columns, splits) for rows in (128, 192) for columns in (64, 96, 128) for splits in (1, 2)),
    Tiling(128, 64, 3),
    Tiling(128, 160),
    Tiling(128, 192),
    Tiling(256, 128),
]
_PAIRED = {
    tiling: replace(tiling, shares="x" if tiling.rows > tiling.columns else "weight")
    for tiling in _UNPAIRED
    if tiling.splits == 1 and min(tiling.rows, tiling.columns) >= 128
}
TILINGS = [*_UNPAIRED, *_PAIRED.values()]
GROUPED_TILINGS = [
    Tiling(64, 128, resident=2),
    *(Tiling(rows, 128, shares=shares) for rows in (64, 128, 192, 256) for shares in (None, "x")),
    Tiling(128, 192),
]
GROUPED_COSTS = sm90.GroupedCosts(
    start=5.27,
    step=0.121,
    step_per_column=0.000312,
    step_per_result=1.89e-05,
    block_scales=1.08,
    tile=0.441,
    tile_per_result=6.79e-05,
    memory_byte=2.11e-07,
    l2_byte=1.78e-08,
)


def choose_tiling(p: Matmul) -> Tiling:
    if p.grouping:
        return min(sm90.grouped_candidates(p, GROUPED_TILINGS), key=lambda tiling: tiling.microseconds(p))
    tiling = min(_UNPAIRED, key=lambda tiling: tiling.microseconds(p))
    # Pairs read less from L2, which saves power, but they start slower. So they pay only in long runs.
    paired = _PAIRED.get(tiling, tiling)
    return paired if 2 < tiling.tiles_per_multiprocessor(p) == paired.tiles_per_multiprocessor(p) else tiling


def variant(p: Matmul, tiling: Tiling | None = None) -> compiler.Variant:
    tiling = tiling or choose_tiling(p)
    return matmul.variant(
        "sm90_gemm",
        p,
        TILE_M=tiling.rows,
        TILE_N=tiling.columns,
        SHARES_X=tiling.shares == "x",
        SHARES_WEIGHT=tiling.shares == "weight",
        SHORT_BLOCKS=sm90.has_short_blocks(p),
        HELD_SCALES=tiling.held_scales,
        SPLITS=tiling.splits,
        SHARED_BYTES=tiling.shared_bytes(p),
        RESIDENT=tiling.resident,
    )


def plan(p: Matmul, tiling: Tiling | None = None) -> Multiply:
    t = tiling or choose_tiling(p)
    blocks = sm90.count_launched_blocks(p, t.count_clusters(p), t.cluster_size, t.splits, t.resident)
    launch = Launch(variant(p, t), p.device, blocks, t.threads(p), t.shared_bytes(p))
    pack = matmul.packer("sm90_gemm.cu", "Arguments", p, weight_group_rows=sm90.group_rows(p))
    x_layout = p.m, p.k, p.k, t.rows >> (t.shares == "x")
    weight_layout = sm90.stacked_rows(p), p.k, p.weight.strides[0], t.columns >> (t.shares == "weight")
    out_layout = p.m, 2 * p.n, 2 * p.n, (16, 2 * (32 if t.columns % 64 else 64))
    static_strides, device = (bool(p.grouping), 0) if p.activations == "static" else None, p.device.handle.index
    allocate = allocator(p.device, p.out_shape, p.dtype)

    def multiply(operands: Operands) -> list[Tensor]:
        x, (weight,), (bias,), _, offsets, _, _ = operands
        out = allocate()
        row_stride, column_stride = static_strides or x.scale.stride()
        arguments = pack(
            x=operand_maps(device, x.qdata.data_ptr(), *x_layout),
            weight=operand_maps(device, weight.qdata.data_ptr(), *weight_layout),
            out=out.data_ptr(),
            offsets=0 if offsets is None else offsets.data_ptr(),
            out_map=tensor_map(device, out.data_ptr(), *out_layout),
            x_scale=x.scale.data_ptr(),
            x_scale_row_stride=row_stride,
            x_scale_column_stride=column_stride,
            scale=weight.scale.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
        )
        launch(arguments)
        return [out]

    return multiply


KERNEL = kernel.MatmulKernel(
    "sm90_gemm",
    lambda p: kernel.fp8_cores_refusal(p) or sm90.refusal(p, narrowest_block=sm90.STEP),
    plan,
    arithmetic=kernel.Arithmetic(fp8_run=sm90.STEP),
    microseconds=lambda p: choose_tiling(p).microseconds(p),
    variant=variant,
    choose_tiling=choose_tiling,
    tilings=TILINGS,
    layouts=(*kernel.ROW_AND_BLOCK_SCALES, kernel.Layout((1, 128))),
    n_multiple=sm90.N_MULTIPLE,
    instruction=r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k32\.f32\.e4m3\.",
)
GROUPED = replace(KERNEL, name="sm90_grouped_gemm", groupings=("offsets",), tilings=GROUPED_TILINGS)
