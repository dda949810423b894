"""What the products that pipeline.cuh feeds have in common: their limits, and how their tiles spread over the GPU."""

from float8.kernels.cuda import compiler, matmul
from float8.kernels.problem import Matmul
from float8.recipe import count_blocks

STEP = 128  # of pipeline.cuh
N_MULTIPLE = 8


def refusal(p: Matmul) -> str | None:
    if reason := compiler.refusal(p.device):
        return reason
    if p.device.capability != 90:
        return f"needs sm90, and this GPU is sm{p.device.capability}"
    if p.n % N_MULTIPLE or p.k % 16:
        return f"needs N to be a multiple of {N_MULTIPLE} and K of 16, not {p.n} and {p.k}"
    row_stride, column_stride = p.weight.strides
    if column_stride != 1 or row_stride % 16 or row_stride < p.k or not p.weight.is_aligned:
        return "needs each row of the weight to be contiguous and to start on a 16-byte boundary"
    if p.has_block_scales and (p.block[1] % STEP or (p.block[0] % 128 and p.block[0] < p.n)):
        return f"needs blocks whose sides are multiples of 128, not {p.block[0]} x {p.block[1]}"
    return matmul.refusal(p)


def count_launched_blocks(p: Matmul, tiles: int, cluster_size: int, splits: int, resident: int) -> int:
    """Clusters that split k take one tile each. Others take turns, and no more start than the last turn needs."""
    turns = 1 if splits > 1 else count_blocks(tiles, max(1, p.device.multiprocessors * resident // cluster_size))
    return count_blocks(tiles, turns) * cluster_size


def tiles_per_multiprocessor(p: Matmul, clusters: int, cluster_size: int) -> int:
    """On the busiest. A cluster lies within one group of multiprocessors, so large ones leave some of them unused."""
    usable = p.device.multiprocessors * (7 if cluster_size > 2 else 8) // 8
    return count_blocks(clusters * cluster_size, usable)


def soft_max(*times: float) -> float:
    """Work that overlaps, though never perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)
