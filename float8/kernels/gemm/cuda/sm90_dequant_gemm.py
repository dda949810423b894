"""Launches sm90_dequant_gemm.cu: 16-bit activations times an fp8 weight with any scales, which may lie transposed."""

import math
from collections.abc import Hashable
from dataclasses import replace

from float8.kernels.costs import Work
from float8.kernels.gemm import kernel
from float8.kernels.gemm.cuda import matmul, sm90
from float8.kernels.gemm.problem import Matmul, Multiply
from float8.kernels.kernel import Arithmetic
from float8.kernels.runtime.cuda.launch import tensor_map
from float8.recipe import WHOLE

ROWS = 128  # of the weight, in every tile
_WEIGHTS_PER_SCALE = 32  # with fewer, the scales would crowd out the stages


class Tiling(sm90.Tiling):
    @property
    def kind(self) -> Hashable:
        return self.depth, self.splits > 1, self.shares_x

    def work(self, p: Matmul) -> Work:
        weights = ROWS * self.depth
        return self.wgmma_work(p, warps=8)._replace(widened=weights, scaled=weights * p.has_block_scales)


TILINGS = [
    *(Tiling(16, ROWS, splits, resident=2) for splits in (1, 4, 6, 8)),
    *(Tiling(32, ROWS, splits, resident=2) for splits in (2, 6)),
    Tiling(64, ROWS, resident=2),
    *(Tiling(64, ROWS, splits) for splits in (2, 3, 4)),
    Tiling(128, ROWS),
    *(Tiling(x_rows, ROWS, splits, depth=64) for x_rows, splits in ((128, 2), (128, 3), (192, 1), (256, 2), (256, 1))),
    # It wins by only 2.5%, but on nearly every large product.
    Tiling(256, ROWS, shares_x=True, depth=64),
]


def _is_transposed(p: Matmul) -> bool:
    return p.weight.strides[1] != 1


def _stored_matrix(p: Matmul) -> tuple[int, int, int]:
    """Returns an expert's rows as they lie in memory, their length, and their stride."""
    return (p.k, p.n, p.weight.strides[1]) if _is_transposed(p) else (p.n, p.k, p.weight.strides[0])


def _cell(p: Matmul, depth: int) -> tuple[int, int]:
    """Returns the largest part of a stage that always lies within one block of scales."""
    if not p.has_block_scales:
        return ROWS, depth
    return math.gcd(p.block[0] if p.block[0] < p.n else 0, ROWS), math.gcd(p.block[1], depth)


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


def plan(p: Matmul, tiling: Tiling) -> Multiply:
    (rows, length, stride), (cell_rows, cell_columns) = _stored_matrix(p), _cell(p, tiling.depth)
    may_start_amid_a_four = tiling.splits > 1 and tiling.depth < sm90.STEP
    in_fours = sm90.has_scales_in_fours(p) and not (_is_transposed(p) or may_start_amid_a_four)
    launch = tiling.launch(
        "sm90_dequant_gemm",
        p,
        threads=2 * ROWS + (128 if tiling.x_rows > 128 else 32 + sm90.SCALE_THREADS),
        X_ROWS=tiling.x_rows,
        DEPTH=tiling.depth,
        SHARES_X=tiling.shares_x,
        TRANSPOSED=_is_transposed(p),
        SCALE_ORDER="columns" if _is_transposed(p) else "rows_in_fours" if in_fours else "rows",
        CELL_ROWS=cell_rows,
        CELL_COLUMNS=cell_columns,
    )
    group_rows = p.weight.group_stride // stride
    pack = matmul.packer("sm90_dequant_gemm.cu", "Arguments", p, weight_group_rows=group_rows)
    box = (tiling.depth, ROWS) if _is_transposed(p) else (ROWS, tiling.depth)
    weight_layout = (p.groups - 1) * group_rows + rows, length, stride, box
    x_rows = tiling.x_rows >> tiling.shares_x
    return sm90.multiplying_16_bit_x(p, x_rows, launch, pack, tensor_map, weight_layout, in_fours)


KERNEL = kernel.MatmulKernel(
    "sm90_dequant_gemm",
    refusal,
    plan,
    arithmetic=Arithmetic(rounds_blocks=True),
    tilings=TILINGS,
    layouts=(
        kernel.ScaleLayout((1, 32)),
        kernel.ScaleLayout((WHOLE, 1), is_transposed=True),
        kernel.ScaleLayout((1, WHOLE)),
        kernel.ScaleLayout((32, 1), is_transposed=True),
        kernel.ScaleLayout((128, 128), is_transposed=True),
        kernel.ScaleLayout((1, 128)),
    ),
    n_multiple=2,
    instruction=r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.",
)
GROUPED_TILINGS = [tiling for tiling in TILINGS if tiling.cluster_size == 1]
GROUPED = replace(KERNEL, name="sm90_grouped_dequant_gemm", groupings=("offsets",), tilings=GROUPED_TILINGS)
