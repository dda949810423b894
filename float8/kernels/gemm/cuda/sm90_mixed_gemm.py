"""Launches sm90_mixed_gemm.cu: 16-bit activations times an fp8 weight, which Hopper's tensor cores widen."""

from collections.abc import Hashable
from dataclasses import replace

from float8.kernels.costs import Work
from float8.kernels.gemm import kernel
from float8.kernels.gemm.cuda import matmul, sm90
from float8.kernels.gemm.problem import Matmul, Multiply
from float8.kernels.kernel import Arithmetic
from float8.kernels.runtime.cuda.launch import operand_maps

MOST_ROWS = 768  # it widens the weight again for each tile of rows


class Tiling(sm90.Tiling):
    @property
    def consumers(self) -> int:
        return self.weight_rows // 64

    @property
    def kind(self) -> Hashable:
        return self.consumers, self.splits > 1

    def is_plausible(self, p: Matmul) -> bool:
        return super().is_plausible(p) and (p.k >= _LONG_SUM or self != _DEEP)

    def work(self, p: Matmul) -> Work:
        weights = self.weight_rows * self.depth
        return self.wgmma_work(p, 4 * self.consumers)._replace(narrowed=weights, scaled=weights * p.has_block_scales)


# It ties with its twin of two resident blocks, and wins by coming first. Its pipeline is deeper, but leaves the next
# kernel no room to start early, which only a long sum makes up for.
_DEEP, _LONG_SUM = Tiling(64, 64, 2), 4096
TILINGS = [
    Tiling(32, 64, resident=2),
    _DEEP,
    Tiling(80, 64, 2),
    *(Tiling(x_rows, 64, splits, resident=2) for x_rows in (32, 48, 64) for splits in (2, 4)),
    *(Tiling(x_rows, 128, splits) for x_rows in (64, 96, 112, 128) for splits in (1, 2)),
    Tiling(48, 128),
    Tiling(80, 128),
    *(Tiling(x_rows, 192, splits) for x_rows, splits in ((32, 1), (32, 2), (48, 2), (64, 1), (64, 2))),
]
GROUPED_TILINGS = [
    Tiling(16, 64, resident=2),
    *(Tiling(x_rows, 128) for x_rows in (32, 48, 64, 96, 128)),
    *(Tiling(x_rows, 192) for x_rows in (16, 32, 48, 64)),
]


def refusal(p: Matmul) -> str | None:
    reason = sm90.refusal(p, narrowest_block=32) or kernel.weight_only_refusal(p) or kernel.fp8_cores_refusal(p)
    return reason or (f"takes at most {MOST_ROWS} rows for each weight" if p.rows_per_group > MOST_ROWS else None)


def plan(p: Matmul, tiling: Tiling) -> Multiply:
    has_short_blocks, in_fours = sm90.has_short_blocks(p), sm90.has_scales_in_fours(p)
    launch = tiling.launch(
        "sm90_mixed_gemm",
        p,
        threads=128 * tiling.consumers + 32 + sm90.SCALE_THREADS * has_short_blocks,
        CONSUMERS=tiling.consumers,
        X_ROWS=tiling.x_rows,
        SHORT_BLOCKS=has_short_blocks,
        SCALE_ORDER="rows_in_fours" if in_fours else "rows",
    )
    pack = matmul.packer("sm90_mixed_gemm.cu", "Arguments", p, weight_group_rows=sm90.group_rows(p))
    weight_layout = sm90.stacked_rows(p), p.k, p.weight.strides[0], tiling.weight_rows
    return sm90.multiplying_16_bit_x(p, tiling.x_rows, launch, pack, operand_maps, weight_layout, in_fours)


KERNEL = kernel.MatmulKernel(
    "sm90_mixed_gemm",
    refusal,
    plan,
    arithmetic=Arithmetic(rounds_blocks=True),
    tilings=TILINGS,
    layouts=(*kernel.ROW_AND_BLOCK_SCALES, kernel.ScaleLayout((1, 32))),
    n_multiple=sm90.N_MULTIPLE,
    instruction=r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.",
)
GROUPED = replace(KERNEL, name="sm90_grouped_mixed_gemm", groupings=("offsets",), tilings=GROUPED_TILINGS)
