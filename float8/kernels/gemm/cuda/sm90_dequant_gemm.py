"""sm90_dequant_gemm.cu: 16-bit activations times an fp8 weight with any scales, which may lie transposed, on Hopper."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from float8.kernels import kernel
from float8.kernels.gemm.costs import moving, soft_max, weight_bytes
from float8.kernels.gemm.cuda import matmul, sm90
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator, operand_maps, tensor_map
from float8.recipe import WHOLE, count_blocks

ROWS = 128
_WEIGHTS_PER_SCALE = 32  # with fewer, the scales would crowd out the stages


class Costs(NamedTuple):
    """In microseconds on an H200. benchmarks/tilings.py fits them."""

    start: float
    tile: float
    tile_per_row: float
    reducing_per_row: float
    latency: float  # of 128 columns, which resident blocks hide from each other
    dequantizing: float
    scaling: float  # the same, where scales change along k
    multiplying_per_row: float
    memory: float  # over the time that the bytes take at full speed


COSTS = Costs(
    start=0.0996,
    tile=1.88,
    tile_per_row=0.000199,
    reducing_per_row=0.0208,
    latency=0.372,
    dequantizing=0.393,
    scaling=0.512,
    multiplying_per_row=0.00532,
    memory=0.844,
)


@dataclass(frozen=True)
class Tiling(kernel.Tiling):
    """The macros of sm90_dequant_gemm.cu by these names."""

    x_rows: int
    depth: int
    splits: int = 1
    resident: int = 1
    shares_x: bool = False

    @property
    def threads(self) -> int:
        return 2 * ROWS + (128 if self.x_rows > 128 else 32 + sm90.SCALE_THREADS)

    @property
    def cluster_size(self) -> int:
        return 2 if self.shares_x else self.splits

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a cluster's tile."""
        return self.x_rows, ROWS << self.shares_x, self.depth

    @property
    def kind(self) -> Hashable:
        return self.depth, self.splits > 1, self.shares_x

    def count_clusters(self, p: Matmul) -> int:
        return matmul.most_row_tiles(p, self.x_rows) * count_blocks(p.n, self.shape[1])

    def microseconds(self, p: Matmul, c: Costs | None = None) -> float:
        c = c or COSTS
        clusters = math.ceil(p.count_row_tiles(self.x_rows)) * count_blocks(p.n, self.shape[1])
        tiles = sm90.tiles_per_multiprocessor(p, clusters, self.cluster_size)
        waves, steps = count_blocks(tiles, self.resident), count_blocks(count_blocks(p.k, 128), self.splits)
        dequantizing = c.scaling if p.has_block_scales else c.dequantizing
        crowd = waves * self.resident if waves > 1 and self.splits == 1 else tiles  # persistent blocks stay together
        step = soft_max(crowd * dequantizing, crowd * c.multiplying_per_row * self.x_rows, waves * c.latency)
        per_row = c.tile_per_row + c.reducing_per_row * (self.splits > 1)
        summing = soft_max(steps * step, c.memory * moving(p, weight_bytes(p)))
        return c.start + summing + waves * (c.tile + per_row * self.x_rows)


TILINGS = [
    *(Tiling(x_rows, 128, splits, resident=2) for x_rows in (16, 32) for splits in (1, 2, 4, 6)),
    Tiling(16, 128, 8, resident=2),
    Tiling(64, 128, resident=2),
    *(Tiling(64, 128, splits) for splits in (1, 2, 3, 4)),
    *(Tiling(128, 64, splits) for splits in (2, 3)),
    Tiling(128, 128),
    Tiling(192, 64),
    Tiling(256, 64, 2),
    Tiling(256, 64, shares_x=True),  # of equal estimates the first wins, and pairs read less from L2
    Tiling(256, 64),
]
GROUPED_TILINGS = [tiling for tiling in TILINGS if tiling.cluster_size == 1]


def choose_tiling(p: Matmul) -> Tiling:
    candidates = sm90.grouped_candidates(p, GROUPED_TILINGS) if p.grouping else TILINGS
    return min(candidates, key=lambda tiling: tiling.microseconds(p))


def _is_transposed(p: Matmul) -> bool:
    return p.weight.strides[1] != 1


def _stored_matrix(p: Matmul) -> tuple[int, int, int]:
    """An expert's rows as they lie in memory, their length, and their stride."""
    return (p.k, p.n, p.weight.strides[1]) if _is_transposed(p) else (p.n, p.k, p.weight.strides[0])


def _cell(p: Matmul, depth: int) -> tuple[int, int]:
    """The largest part of a stage that always lies within one block of scales."""
    if not p.has_block_scales:
        return ROWS, depth
    return math.gcd(p.block[0] if p.block[0] < p.n else 0, ROWS), math.gcd(p.block[1], depth)


def _scale_order(p: Matmul, tiling: Tiling) -> str:
    if _is_transposed(p):
        return "columns"
    may_start_amid_a_four = tiling.splits > 1 and tiling.depth < sm90.STEP
    return "rows_in_fours" if sm90.has_scales_in_fours(p) and not may_start_amid_a_four else "rows"


def refusal(p: Matmul) -> str | None:
    if reason := sm90.device_refusal(p) or kernel.weight_only_refusal(p) or kernel.fp8_cores_refusal(p):
        return reason
    if p.n % 2 or p.k % 8:
        return f"needs N to be even and K a multiple of 8, not {p.n} and {p.k}"
    rows, length, stride = _stored_matrix(p)
    if 1 not in p.weight.strides or stride % 16 or stride < length or not p.weight.is_aligned:
        return "needs each row of the weight, or each column, to be contiguous and to start on a 16-byte boundary"
    cell_rows, cell_columns = _cell(p, 64)
    if cell_rows * cell_columns < _WEIGHTS_PER_SCALE or (cell_rows if _is_transposed(p) else cell_columns) == 1:
        return f"needs blocks that hold whole runs of {_WEIGHTS_PER_SCALE} weights, not {p.block[0]} x {p.block[1]}"
    if p.weight.group_stride % stride or (p.groups - 1) * p.weight.group_stride // stride + rows > 2**30:
        return "needs the experts to lie whole rows apart, and at most 2^30 rows in all"
    if p.grouping and _is_transposed(p) and p.k % 128:  # the last stage would hold the next expert's NaN
        return f"needs K to be a multiple of 128 for transposed experts, not {p.k}"
    return matmul.refusal(p)


def variant(p: Matmul, tiling: Tiling | None = None) -> compiler.Variant:
    tiling = tiling or choose_tiling(p)
    cell_rows, cell_columns = _cell(p, tiling.depth)
    return matmul.variant(
        "sm90_dequant_gemm",
        p,
        TRANSPOSED=_is_transposed(p),
        SCALE_ORDER=_scale_order(p, tiling),
        CELL_ROWS=cell_rows,
        CELL_COLUMNS=cell_columns,
        SHARED_BYTES=compiler.shared_bytes_per_block(p.device, tiling.resident),
        **{name.upper(): value for name, value in vars(tiling).items()},
    )


def plan(p: Matmul, tiling: Tiling | None = None) -> Multiply:
    t, (rows, length, stride) = tiling or choose_tiling(p), _stored_matrix(p)
    blocks = sm90.count_launched_blocks(p, t.count_clusters(p), t.cluster_size, t.splits, t.resident)
    launch = Launch(variant(p, t), p.device, blocks, t.threads, compiler.shared_bytes_per_block(p.device, t.resident))
    group_rows, box = p.weight.group_stride // stride, (t.depth, ROWS) if _is_transposed(p) else (ROWS, t.depth)
    pack = matmul.packer("sm90_dequant_gemm.cu", "Arguments", p, weight_group_rows=group_rows)
    x_layout = p.m, 2 * p.k, 2 * p.k, t.x_rows >> t.shares_x
    weight_layout = (p.groups - 1) * group_rows + rows, length, stride, box
    allocate, device = allocator(p.device, p.out_shape, p.dtype), p.device.handle.index
    copies_fours = _scale_order(p, t) == "rows_in_fours"

    def multiply(operands: Operands) -> list[Tensor]:
        out, ((qdata, scale, _),) = allocate(), operands.weights
        scale = kernel.aligned(scale) if copies_fours else scale
        x = operand_maps(device, operands.x.data_ptr(), *x_layout)
        weight = tensor_map(device, qdata.data_ptr(), *weight_layout)
        launch(pack(x=x, weight=weight, **matmul.addresses(operands, scale, out)))
        return [out]

    return multiply


KERNEL = kernel.MatmulKernel(
    "sm90_dequant_gemm",
    refusal,
    plan,
    arithmetic=kernel.Arithmetic(rounds_blocks=True),
    microseconds=lambda p: choose_tiling(p).microseconds(p),
    variant=variant,
    choose_tiling=choose_tiling,
    tilings=TILINGS,
    layouts=(
        kernel.Layout((1, 32)),
        kernel.Layout((WHOLE, 1), is_transposed=True),
        kernel.Layout((1, WHOLE)),
        kernel.Layout((32, 1), is_transposed=True),
        kernel.Layout((128, 128), is_transposed=True),
        kernel.Layout((1, 128)),
    ),
    n_multiple=2,
    instruction=r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.",
)
GROUPED = replace(KERNEL, name="sm90_grouped_dequant_gemm", groupings=("offsets",), tilings=GROUPED_TILINGS)
