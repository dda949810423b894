"""decode.cu: a few rows of 16-bit activations times an fp8 weight."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from float8.kernels import kernel
from float8.kernels.gemm.cuda import matmul
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.recipe import count_blocks

MOST_ROWS = 128  # it reads the weight again for each group of rows
CHUNK = 64
_MOST_STAGES = 5  # with more bytes in flight the memory is no faster, and the first ones arrive later


class Costs(NamedTuple):
    """In microseconds on an H200, to rank tilings. benchmarks/tilings.py fits them."""

    step: float  # of one warp, as are the next three
    weight_tile: float
    x_tile: float
    tile_pair: float
    idle_warps: float  # latency costs each wave as much as so many more warps would
    wave: float
    reducing: float
    weight_byte: float  # the same for all tilings


COSTS = Costs(
    step=0.0044,
    weight_tile=0.0134,
    x_tile=0.003,
    tile_pair=0.00215,
    idle_warps=4.7,
    wave=1.29,
    reducing=0.00102,
    weight_byte=1e-7,
)


def _runs_in_chunk(p: Matmul) -> int:
    """RUNS of decode.cu."""
    return 2 if p.has_block_scales and p.block[1] % CHUNK else 1


@dataclass(frozen=True)
class Tiling(kernel.Tiling):
    """The macros of decode.cu by these names."""

    x_tiles: int
    tiles: int
    row_warps: int
    k_warps: int
    resident: int

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.row_warps

    @property
    def warps(self) -> int:
        return self.row_warps * self.k_warps

    @property
    def shape(self) -> tuple[int, int, int]:
        return 8 * self.x_tiles, self.rows, CHUNK * self.k_warps

    @property
    def kind(self) -> Hashable:
        return self.x_tiles, self.row_warps > 1

    def count_blocks(self, p: Matmul) -> int:
        return count_blocks(p.n, self.rows) * matmul.most_row_tiles(p, 8 * self.x_tiles)

    def stages(self, p: Matmul) -> int:
        """The depth of the pipeline, or 0 if the sums have no room."""
        # Registers: block scales need unscaled sums too, and only for sm90 does the compiler fit the largest tiles.
        most_tiles = (24, 16) if p.device.capability == 90 else (16, 12)
        if self.tiles * self.x_tiles > most_tiles[p.has_block_scales]:
            return 0
        if _runs_in_chunk(p) > 1 and p.device.capability != 90 and self.tiles * self.x_tiles * self.resident > 16:
            return 0
        room = compiler.shared_bytes_per_block(p.device, self.resident)
        if 4 * (self.k_warps * 8 * self.x_tiles * (self.rows + 4) + 2 * self.rows) > room:
            return 0
        scales = 4 * _runs_in_chunk(p) * self.k_warps * self.rows if p.has_block_scales else 128
        return min(_MOST_STAGES, room // (CHUNK * self.k_warps * (self.rows + 16 * self.x_tiles) + scales))

    def fits(self, p: Matmul) -> bool:
        return self.stages(p) >= 2

    def microseconds(self, p: Matmul, c: Costs | None = None) -> float:
        c = c or COSTS
        tiles = round(p.count_row_tiles(8 * self.x_tiles)) * count_blocks(p.n, self.rows)
        blocks = count_blocks(tiles, p.device.multiprocessors)  # on the busiest multiprocessor
        waves = count_blocks(blocks, self.resident)
        warp_step = self.tiles * (c.weight_tile + c.tile_pair * self.x_tiles) + c.x_tile * self.x_tiles + c.step
        warps = blocks * self.warps + c.idle_warps * waves
        multiplying = count_blocks(p.k, CHUNK * self.k_warps) * warp_step * warps
        finishing = c.wave * waves + c.reducing * blocks * self.rows * self.x_tiles * self.k_warps
        return multiplying + finishing + c.weight_byte * p.n * p.k


# Of equal costs the first wins. Fewer resident blocks have deeper pipelines.
_SHAPES_BY_X_TILES = {
    1: [(1, 1, 8, 2), (1, 1, 8, 3), *((1, 1, 4, resident) for resident in range(3, 8)), (1, 2, 4, 4)],
    2: [(1, 1, 8, 2), (1, 1, 8, 3), (1, 1, 4, 3), (1, 1, 4, 5), (2, 1, 4, 2), (2, 1, 4, 3), (2, 1, 4, 4), (2, 1, 8, 1)],
    4: [(1, 1, 8, 1), (2, 1, 8, 1), (3, 1, 8, 1), (2, 1, 4, 2), (2, 1, 4, 3), (4, 1, 4, 2)],
    8: [(2, 1, 8, 1), (3, 1, 8, 1), (2, 1, 4, 2), (3, 1, 4, 2), (2, 4, 1, 2)],
}
TILINGS = [Tiling(x_tiles, *shape) for x_tiles, shapes in _SHAPES_BY_X_TILES.items() for shape in shapes]
GROUPED_TILINGS = [
    *(t for t in TILINGS if t.x_tiles <= 4),
    *(Tiling(1, *shape) for shape in ((2, 1, 4, 4), (1, 2, 2, 6), (1, 4, 2, 3), (2, 2, 2, 4))),
]


def candidates(p: Matmul) -> list[Tiling]:
    """Those that fit the GPU, and take x in one to four groups with little of them empty."""
    x_tiles = 1 if p.grouping == "ids" else count_blocks(round(p.rows_per_group), 8)
    tilings = GROUPED_TILINGS if p.grouping else TILINGS
    return [t for t in tilings if x_tiles / 4 <= t.x_tiles < 2 * x_tiles and t.fits(p)]


def choose_tiling(p: Matmul) -> Tiling:
    """Siblings split k as each of them would alone. Nothing else of a tiling changes the order of a sum."""
    k_warps = choose_tiling(p.apart()[0]).k_warps if len(p.weights) > 1 else None
    return min((t for t in candidates(p) if k_warps in (None, t.k_warps)), key=lambda t: t.microseconds(p))


def refusal(p: Matmul) -> str | None:
    if reason := compiler.refusal(p.device) or kernel.weight_only_refusal(p):
        return reason
    if p.rows_per_group > MOST_ROWS:
        return f"takes at most {MOST_ROWS} rows for each weight, not {p.rows_per_group:.0f}"
    if p.weight.strides[1] != 1:
        return "needs the weight's rows to be contiguous"
    if p.has_block_scales and p.block[1] % (CHUNK // 2):
        return f"needs blocks to be a multiple of {CHUNK // 2} wide, not {p.block[1]}"
    return matmul.refusal(p)


def microseconds(p: Matmul) -> float:
    """On an H200. It starts soon, and with one tile of x it reads as fast as the memory allows."""
    if p.m <= 8:
        return 1.2 + 2.2e-7 * p.n * p.k
    return 1.2 + 2.7e-7 * p.n * p.k + 1.5e-4 * p.k if p.m <= 16 else kernel.NO_ESTIMATE


def variant(p: Matmul, tiling: Tiling | None = None) -> compiler.Variant:
    tiling = tiling or choose_tiling(p)
    return matmul.variant(
        "decode",
        p,
        ALIGNED=p.weight.is_aligned and (p.k | p.weight.strides[0] | p.weight.group_stride) % 16 == 0,
        ALL_OF_X=p.rows_per_group <= 8 * tiling.x_tiles,
        BY_IDS=p.grouping == "ids",
        PRODUCTS=len(p.weights),
        STAGES=tiling.stages(p),
        SHARED_BYTES=compiler.shared_bytes_per_block(p.device, tiling.resident),
        **{name.upper(): value for name, value in vars(tiling).items()},
    )


def sharing_key(p: Matmul) -> Hashable:
    return variant(p, Tiling(x_tiles=1, tiles=1, row_warps=1, k_warps=choose_tiling(p).k_warps, resident=1))


def _packer(p: Matmul) -> Callable[..., bytes]:
    strides = {"weight_stride": p.weight.strides[0], "weight_group_stride": p.weight.group_stride}
    return matmul.packer("decode.cu", "Product", p, **strides, ids_per_row=p.batch_shape[-1] if p.grouping else 1)


def plan(p: Matmul, tiling: Tiling | None = None) -> Multiply:
    tiling, apart = tiling or choose_tiling(p), p.apart()
    shared_bytes = compiler.shared_bytes_per_block(p.device, tiling.resident)
    launch = Launch(variant(p, tiling), p.device, sum(map(tiling.count_blocks, apart)), 32 * tiling.warps, shared_bytes)
    products = [(allocator(p.device, each.out_shape, p.dtype), _packer(each)) for each in apart]

    def multiply(operands: Operands) -> list[Tensor]:
        x, weights, biases, _, offsets, ids, _ = operands
        outs, arguments = [], b""
        for (allocate, pack), weight, bias in zip(products, weights, biases):  # noqa: B905 - it is slow
            outs.append(out := allocate())
            arguments += pack(
                x=x.data_ptr(),
                weight=weight.qdata.data_ptr(),
                scale=weight.scale.data_ptr(),
                bias=0 if bias is None else bias.data_ptr(),
                out=out.data_ptr(),
                offsets=0 if offsets is None else offsets.data_ptr(),
                ids=0 if ids is None else ids.data_ptr(),
            )
        launch(arguments)
        return outs

    return multiply


def _smallest_last(tilings: list[Tiling]) -> list[Tiling]:
    """The contract takes the last of each kind, which then has room for block scales."""
    return sorted(tilings, key=lambda t: (t.x_tiles, -t.tiles))


KERNEL = kernel.MatmulKernel(
    "cuda_decode",
    refusal,
    plan,
    microseconds=microseconds,
    sharing_key=sharing_key,
    variant=variant,
    choose_tiling=choose_tiling,
    tilings=_smallest_last(TILINGS),
    layouts=(*kernel.ROW_AND_BLOCK_SCALES, kernel.Layout((1, 32))),
    instruction=r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.",
)
GROUPED = replace(
    KERNEL,
    name="cuda_grouped_decode",
    groupings=("offsets", "ids"),
    microseconds=lambda p: kernel.NO_ESTIMATE,
    sharing_key=None,
    tilings=_smallest_last(GROUPED_TILINGS),
)
