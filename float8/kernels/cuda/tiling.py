"""How Hopper's two products spread their tiles over the GPU."""

from float8.kernels.entry import Product
from float8.recipe import count_blocks

STEP = 128  # of ring.cuh


def count_launched_blocks(p: Product, tiles: int, cluster_size: int, splits: int, resident: int) -> int:
    """Clusters that split k take one tile each. Others take turns, and no more start than the last turn needs."""
    turns = 1 if splits > 1 else count_blocks(tiles, max(1, p.device.multiprocessors * resident // cluster_size))
    return count_blocks(tiles, turns) * cluster_size


def tiles_per_multiprocessor(p: Product, clusters: int, cluster_size: int) -> int:
    """On the busiest. A cluster lies within one group of multiprocessors, so large ones leave some of them unused."""
    usable = p.device.multiprocessors * (7 if cluster_size > 2 else 8) // 8
    return count_blocks(clusters * cluster_size, usable)


def soft_max(*times: float) -> float:
    """Work that overlaps, though never perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)
