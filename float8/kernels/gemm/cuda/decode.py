"""Launches decode.cu: a few rows of 16-bit activations times an fp8 weight."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from float8.kernels.costs import Work, streaming
from float8.kernels.gemm import kernel
from float8.kernels.gemm.cuda import matmul
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import best_of
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import allocator
from float8.recipe import count_blocks

MOST_ROWS = 128  # it reads the weight again for each group of rows
CHUNK = 64
_MOST_STAGES = 5  # with more bytes in flight the memory is no faster, and the first ones arrive later


def _runs_in_chunk(p: Matmul) -> int:
    """Returns the runs of columns in a chunk that each share a scale, which decode.cu calls RUNS."""
    return 2 if p.has_block_scales and p.block[1] % CHUNK else 1


def _is_one_tile_high(p: Matmul) -> bool:
    return p.m <= 8 and not p.grouping


@dataclass(frozen=True)
class Tiling(matmul.Tiling):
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

    def stages(self, p: Matmul) -> int:
        """Returns the depth of the pipeline, or 0 if the sums have no room."""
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

    def is_plausible(self, p: Matmul) -> bool:
        """Empty tiles of x take room from the pipeline, which the estimate does not see."""
        return super().is_plausible(p) and (bool(p.grouping) or self.x_tiles < 2 * count_blocks(p.m, 8))

    def work(self, p: Matmul) -> Work:
        x_rows, rows, step = self.shape
        promoted = x_rows * rows * self.k_warps if p.has_block_scales else 0
        return self.mma_work(p, self.resident, self.warps, self.k_warps)._replace(
            widened=rows * step, promoted=promoted
        )


# Of equal costs the first wins, and fewer resident blocks have deeper pipelines. The contract forces the last of each
# kind, which must have room for block scales.
_SHAPES_BY_X_TILES = {
    1: [(1, 1, 8, 2), (1, 1, 8, 3), (1, 1, 4, 3), (1, 1, 4, 5), (1, 1, 4, 6), (2, 1, 4, 4), (1, 1, 4, 7)],
    2: [(1, 1, 8, 2), (1, 1, 4, 3), (1, 1, 4, 5), (2, 1, 4, 2), (2, 1, 4, 3), (2, 1, 4, 4), (3, 1, 8, 1), (2, 1, 8, 1)],
    4: [(3, 1, 8, 1), (2, 1, 8, 1), (2, 1, 4, 2), (2, 1, 4, 3), (1, 1, 8, 1)],
    8: [(3, 1, 8, 1), (2, 1, 8, 1), (3, 1, 4, 2), (2, 1, 4, 2), (2, 4, 1, 2)],
}
TILINGS = [Tiling(x_tiles, *shape) for x_tiles, shapes in _SHAPES_BY_X_TILES.items() for shape in shapes]
GROUPED_TILINGS = [
    *(Tiling(1, 1, 1, 4, resident) for resident in (4, 5, 6)),
    *(Tiling(1, *shape) for shape in ((1, 2, 2, 6), (2, 1, 4, 4), (2, 2, 2, 4))),
    Tiling(2, 2, 1, 4, 4),
    *(Tiling(4, *shape) for shape in ((4, 1, 4, 2), (2, 1, 4, 2))),
]


class _Decode(kernel.MatmulKernel):
    def microseconds(self, p: Matmul) -> float:
        """Estimates the time. With one tile of x no kernel is faster, so it gives a bound below every estimate."""
        return streaming(p.device, p.weight_bytes, launches=0) if _is_one_tile_high(p) else super().microseconds(p)

    def best_tiling(self, p: Matmul) -> Any:
        """Chooses a tiling in which siblings split k as each would alone. Nothing else changes the order of a sum."""
        if _is_one_tile_high(p):  # Copying more rows of x costs it next to nothing.
            p = replace(p, batch_shape=(1,))
        if len(p.weights) == 1:
            return super().best_tiling(p)
        k_warps = self.best_tiling(p.apart()[0]).k_warps
        return best_of([tiling for tiling in TILINGS if tiling.k_warps == k_warps], p)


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


def _is_aligned(p: Matmul) -> bool:
    return p.weight.is_aligned and (p.k | p.weight.strides[0] | p.weight.group_stride) % 16 == 0


def _sharing_key(p: Matmul) -> Hashable:
    return p.weight.dtype, _is_aligned(p), KERNEL.best_tiling(p).k_warps


def _packer(p: Matmul) -> Callable[..., bytes]:
    strides = {"weight_stride": p.weight.strides[0], "weight_group_stride": p.weight.group_stride}
    return matmul.packer("decode.cu", "Product", p, **strides, ids_per_row=p.batch_shape[-1] if p.grouping else 1)


def plan(p: Matmul, tiling: Tiling) -> Multiply:
    apart = p.apart()
    launch = matmul.launch(
        "decode",
        p,
        blocks=sum(map(tiling.most_tiles, apart)),
        threads=32 * tiling.warps,
        shared_bytes=compiler.shared_bytes_per_block(p.device, tiling.resident),
        ALIGNED=_is_aligned(p),
        ALL_OF_X=p.rows_per_group <= 8 * tiling.x_tiles,
        BY_IDS=p.grouping == "ids",
        PRODUCTS=len(apart),
        STAGES=tiling.stages(p),
        **{name.upper(): value for name, value in vars(tiling).items()},
    )
    products = [(allocator(p.device, each.out_shape, p.dtype), _packer(each)) for each in apart]

    def multiply(operands: Operands) -> list[Tensor]:
        x, weights, biases, _, offsets, ids, _, _, _ = operands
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


KERNEL = _Decode(
    "cuda_decode",
    refusal,
    plan,
    sharing_key=_sharing_key,
    tilings=TILINGS,
    layouts=(*kernel.ROW_AND_BLOCK_SCALES, kernel.ScaleLayout((1, 32))),
    instruction=r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.",
)
GROUPED = replace(
    KERNEL, name="cuda_grouped_decode", groupings=("offsets", "ids"), sharing_key=None, tilings=GROUPED_TILINGS
)
