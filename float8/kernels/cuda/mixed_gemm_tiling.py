"""The tiles of mixed_gemm.cu, and the cost model that chooses among them."""

from typing import NamedTuple

from float8.kernels.cuda.tiling import STEP, soft_max, tiles_per_multiprocessor
from float8.kernels.entry import Product
from float8.recipe import count_blocks


class Tiling(NamedTuple):
    """The macros of mixed_gemm.cu by these names."""

    consumers: int
    x_rows: int
    splits: int = 1
    resident: int = 1

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    def count_tiles(self, p: Product) -> int:
        return count_blocks(p.m, self.x_rows) * count_blocks(p.n, self.rows)


TILINGS = [
    Tiling(1, 32, resident=2),
    *(Tiling(1, x_rows, splits, resident=2) for x_rows in (32, 48, 64) for splits in (2, 4)),
    *(Tiling(1, x_rows, splits) for x_rows, splits in ((64, 2), (80, 1), (80, 2))),
    *(Tiling(2, x_rows, splits) for x_rows in (64, 80, 96, 112, 128) for splits in (1, 2)),
    Tiling(2, 48),
    Tiling(2, 64, 3),
    *(Tiling(3, x_rows, splits) for x_rows, splits in ((48, 2), (64, 1), (64, 2))),
]


def microseconds(p: Product, t: Tiling) -> float:
    """Fitted to an H200. benchmarks/tilings.py shows how far its choices are from the best."""
    tiles = tiles_per_multiprocessor(p, t.count_tiles(p), t.splits)
    waves, steps = count_blocks(tiles, t.resident), count_blocks(count_blocks(p.k, STEP), t.splits)
    crowd = 0.8 * tiles + 0.2 * waves * t.resident  # blocks that start early do not always spread evenly
    multiplying = crowd * t.consumers * (0.065 + 0.02 * p.has_block_scales + 2.1e-3 * t.x_rows)
    receiving = crowd * 4e-4 * (2 * min(t.x_rows, p.m) + t.rows)
    gathering = 8.3e-3 * crowd * t.consumers * t.x_rows if t.splits > 1 else 0
    latency = waves * (0.22 + 0.08 * p.has_block_scales)
    summing = soft_max(steps * soft_max(multiplying, receiving, latency), 2.2e-7 * p.n * p.k)
    return 0.85 + summing + 1.3 * waves + gathering


def choose_tiling(p: Product) -> Tiling:
    return min(TILINGS, key=lambda tiling: microseconds(p, tiling))
