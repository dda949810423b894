"""The tiles of gemm.cu, and the cost model that chooses among them."""

from typing import NamedTuple

from float8.kernels.entry import Product
from float8.recipe import count_blocks

STEP = 128


class Tiling(NamedTuple):
    rows: int
    columns: int
    splits: int = 1
    shares: str | None = None  # the operand that a pair of blocks loads together: "x" or "weight"

    @property
    def resident(self) -> int:
        """Blocks on each multiprocessor. Its tensor cores need two consumers to stay busy, and these have one."""
        return 2 if self.rows == 64 else 1

    @property
    def threads(self) -> int:
        """THREADS of gemm.cu."""
        if self.rows == 64:
            return 160
        return 384 if (self.rows // 128 + 1) * self.columns >= 256 else 288

    @property
    def cluster_size(self) -> int:
        return 2 if self.shares else self.splits

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.rows * (2 if self.shares == "weight" else 1), self.columns * (2 if self.shares == "x" else 1)

    def count_clusters(self, p: Product) -> int:
        return count_blocks(p.m, self.cluster_shape[0]) * count_blocks(p.n, self.cluster_shape[1])


_UNPAIRED = [
    *(Tiling(64, columns) for columns in (64, 96, 128)),
    *(Tiling(64, columns, splits) for columns, splits in ((32, 4), (64, 3), (96, 4), (128, 2), (128, 4))),
    *(Tiling(128, columns) for columns in (64, 96, 128, 160, 192)),
    *(Tiling(128, columns, 2) for columns in (64, 96, 128)),
    Tiling(256, 128),
]
_PAIRED = {
    tiling: tiling._replace(shares="x" if tiling.rows > tiling.columns else "weight")
    for tiling in _UNPAIRED
    if tiling.splits == 1 and min(tiling.rows, tiling.columns) >= 128
}
TILINGS = [*_UNPAIRED, *_PAIRED.values()]


def _tiles_per_multiprocessor(p: Product, t: Tiling) -> int:
    # A cluster lies within one group of multiprocessors, so large ones leave a few of them unused.
    usable = p.device.multiprocessors * (15 if t.cluster_size > 2 else 16) // 16
    return count_blocks(t.count_clusters(p) * t.cluster_size, usable)


def _soft_max(*times: float) -> float:
    """Work that overlaps, though never perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)


def microseconds(p: Product, t: Tiling) -> float:
    """Fitted to an H200. benchmarks/tilings.py shows how far its choices are from the best."""
    tiles, steps = _tiles_per_multiprocessor(p, t), count_blocks(count_blocks(p.k, STEP), t.splits)
    waves, area, rows = count_blocks(tiles, t.resident), t.rows * t.columns, min(t.rows, p.m)
    latency = 0.084 + 8.5e-4 * t.columns + 0.01 * p.has_block_scales
    step = _soft_max(tiles * 1.78e-5 * area, tiles * 3.7e-4 * (rows + t.columns), waves * latency)
    gathering = 1.09 + 1.13e-4 * rows * t.columns if t.splits > 1 else 0
    multiplying = steps * step + waves * (0.88 + gathering) + tiles * 1e-4 * area
    loading = 3.3e-7 * p.n * p.k + 2.6e-6 * t.count_clusters(p) * t.splits * steps * (rows + t.columns)
    return _soft_max(multiplying, loading)


def choose_tiling(p: Product) -> Tiling:
    tiling = min(_UNPAIRED, key=lambda tiling: microseconds(p, tiling))
    # Pairs read less from L2, which saves power, but they start slower. So they pay only in long runs.
    paired, tiles = _PAIRED.get(tiling, tiling), _tiles_per_multiprocessor(p, tiling)
    return paired if 2 < tiles == _tiles_per_multiprocessor(p, paired) else tiling
