"""What the products that pipeline.cuh feeds have in common: their limits, and how their tiles spread over the GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from float8.kernels.gemm.costs import soft_max
from float8.kernels.gemm.cuda import matmul
from float8.kernels.gemm.problem import Matmul
from float8.kernels.kernel import Tiling
from float8.kernels.runtime.cuda import compiler
from float8.recipe import count_blocks

SomeTiling = TypeVar("SomeTiling", bound=Tiling)
STEP = 128  # of pipeline.cuh
SCALE_THREADS = 64  # of staged_scales.cuh
N_MULTIPLE = 8


def device_refusal(p: Matmul) -> str | None:
    reason = None if p.device.capability == 90 else f"needs sm90, and this GPU is sm{p.device.capability}"
    return compiler.refusal(p.device) or reason


def refusal(p: Matmul, narrowest_block: int) -> str | None:
    if reason := device_refusal(p):
        return reason
    if p.n % N_MULTIPLE or p.k % 16:
        return f"needs N to be a multiple of {N_MULTIPLE} and K of 16, not {p.n} and {p.k}"
    row_stride, column_stride = p.weight.strides
    if column_stride != 1 or row_stride % 16 or row_stride < p.k or not p.weight.is_aligned:
        return "needs each row of the weight to be contiguous and to start on a 16-byte boundary"
    if p.has_block_scales and p.block[1] % narrowest_block:
        return f"needs blocks to be a multiple of {narrowest_block} wide, not {p.block[1]}"
    if p.weight.group_stride % row_stride or stacked_rows(p) > 2**30:
        return "needs the experts to lie whole rows apart, and at most 2^30 rows in all"
    return matmul.refusal(p)


def has_short_blocks(p: Matmul) -> bool:
    """Whether a scale that changes along k can also change within 128 x 128 weights."""
    return p.has_block_scales and (p.block[1] % STEP != 0 or (p.block[0] % 128 != 0 and p.block[0] < p.n))


def has_scales_in_fours(p: Matmul) -> bool:
    """Whether each step has four scales for each row, in a grid that `aligned` leaves in its layout."""
    columns, group_stride = p.k // 32, p.weight.scale_group_stride
    is_contiguous = p.weight.scale_strides == (columns, 1) and group_stride == p.n * columns * bool(p.grouping)
    return p.block == (1, 32) and p.k % STEP == 0 and is_contiguous


def group_rows(p: Matmul) -> int:
    """TMA sees the experts as one matrix, in which each starts this many rows after the last."""
    return p.weight.group_stride // p.weight.strides[0]


def stacked_rows(p: Matmul) -> int:
    return (p.groups - 1) * group_rows(p) + p.n


def count_launched_blocks(p: Matmul, tiles: int, cluster_size: int, splits: int, resident: int) -> int:
    """Clusters that split k take one tile each. Others take turns, and no more start than the last turn needs."""
    if p.grouping:  # `tiles` is only a bound
        return min(tiles, max(1, p.device.multiprocessors * resident // cluster_size)) * cluster_size
    turns = 1 if splits > 1 else count_blocks(tiles, max(1, p.device.multiprocessors * resident // cluster_size))
    return count_blocks(tiles, turns) * cluster_size


def tiles_per_multiprocessor(p: Matmul, clusters: int, cluster_size: int) -> int:
    """On the busiest. A cluster lies within one group of multiprocessors, so large ones leave some of them unused."""
    usable = p.device.multiprocessors * (7 if cluster_size > 2 else 8) // 8
    return count_blocks(clusters * cluster_size, usable)


class GroupedCosts(NamedTuple):
    """A kernel's constants for groups, in microseconds on an H200. benchmarks/grouped_tilings.py fits them."""

    start: float
    step: float  # its latency, which resident blocks hide from each other
    step_per_column: float
    step_per_result: float
    block_scales: float  # the factor by which they lengthen a step
    tile: float
    tile_per_result: float
    memory_byte: float
    l2_byte: float

    def microseconds(self, p: Matmul, shape: tuple[int, int], busy_rows: float, resident: int, l2_bytes: int) -> float:
        """For tiles whose steps each load `l2_bytes`. The pipeline runs on from tile to tile."""
        (rows, columns), steps = shape, count_blocks(p.k, STEP)
        row_tiles, column_tiles = p.count_row_tiles(rows), count_blocks(p.n, columns)
        # The busiest block's turns, over the likely numbers of tiles. A group has one more than the others, or not.
        odds = row_tiles / p.groups % 1
        likely = [row_tiles + deviation * math.sqrt(p.groups * odds * (1 - odds)) for deviation in (-1, -0.3, 0.3, 1)]
        slots = p.device.multiprocessors * resident
        turns = sum(max(1, math.ceil(round(each * column_tiles) / slots)) for each in likely) / len(likely)
        step = soft_max(self.step, resident * columns * (self.step_per_column + self.step_per_result * busy_rows))
        step *= self.block_scales if p.has_block_scales else 1
        computing = turns * (steps * step + self.tile + self.tile_per_result * resident * rows * columns)
        loading = self.memory_byte * (p.active_groups * p.n * p.k + p.m * (2 * p.n + p.k))
        traffic = self.l2_byte * row_tiles * column_tiles * steps * l2_bytes
        return self.start + (computing**6 + loading**6) ** (1 / 6) + traffic


def grouped_candidates(p: Matmul, tilings: Sequence[SomeTiling]) -> list[SomeTiling]:
    """Those that a group of the usual size would not leave mostly empty."""
    most_rows = max(16 + 3 * p.rows_per_group, min(tiling.shape[0] for tiling in tilings))
    return [tiling for tiling in tilings if tiling.shape[0] <= most_rows and tiling.fits(p)]
