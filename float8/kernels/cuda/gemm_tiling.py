"""The tiles of gemm.cu, and the cost model that chooses among them."""

from typing import NamedTuple

from float8.kernels.cuda.compiler import shared_bytes_per_block
from float8.kernels.cuda.tiling import STEP, soft_max, tiles_per_multiprocessor
from float8.kernels.entry import Product
from float8.recipe import count_blocks


class Tiling(NamedTuple):
    rows: int
    columns: int
    splits: int = 1
    resident: int = 1  # blocks on each multiprocessor
    shares: str | None = None  # the operand that a pair of blocks loads together: "x" or "weight"

    @property
    def threads(self) -> int:
        """THREADS of gemm.cu."""
        consumers = 2 if self.rows == 256 else self.rows // 64
        moves_registers = consumers > 1 and (self.rows // 64 + consumers) * self.columns >= 512
        return 128 * consumers + (128 if moves_registers else 32)

    @property
    def cluster_size(self) -> int:
        return 2 if self.shares else self.splits

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.rows * (2 if self.shares == "weight" else 1), self.columns * (2 if self.shares == "x" else 1)

    def count_clusters(self, p: Product) -> int:
        return count_blocks(p.m, self.cluster_shape[0]) * count_blocks(p.n, self.cluster_shape[1])

    def shared_bytes(self, p: Product) -> int:
        """Small tiles leave room for the blocks of quantize.cu, so that each kernel can start while the other runs."""
        room = 8192 if self.rows * self.columns < 128 * 192 else 0
        return shared_bytes_per_block(p.device, self.resident) - room // self.resident


_UNPAIRED = [
    *(Tiling(64, columns, splits, resident=2) for columns, splits in ((32, 2), (32, 4), (64, 1), (64, 2))),
    *(Tiling(64, columns, splits) for columns in (64, 96) for splits in (1, 2)),
    *(Tiling(rows, columns, splits) for rows in (128, 192) for columns in (64, 96, 128) for splits in (1, 2)),
    Tiling(128, 64, 3),
    Tiling(128, 160),
    Tiling(128, 192),
    Tiling(256, 128),
]
_PAIRED = {
    tiling: tiling._replace(shares="x" if tiling.rows > tiling.columns else "weight")
    for tiling in _UNPAIRED
    if tiling.splits == 1 and min(tiling.rows, tiling.columns) >= 128
}
TILINGS = [*_UNPAIRED, *_PAIRED.values()]


def _tiles_per_multiprocessor(p: Product, t: Tiling) -> int:
    return tiles_per_multiprocessor(p, t.count_clusters(p), t.cluster_size)


def microseconds(p: Product, t: Tiling) -> float:
    """With quantizing x, and fitted to an H200. benchmarks/tilings.py shows how far its choices are from the best."""
    waves = count_blocks(_tiles_per_multiprocessor(p, t), t.resident)
    steps = count_blocks(count_blocks(p.k, STEP), t.splits)
    area = t.resident * t.rows * t.columns  # blocks that start early crowd together, even with multiprocessors to spare
    latency = 0.07 + 9.6e-4 * t.columns + 0.04 * (p.has_block_scales and t.columns in (96, 160, 192))
    multiplying = waves * steps * soft_max(1.7e-5 * area, latency)
    rows_read = p.m * count_blocks(p.n, t.columns) + p.n * count_blocks(p.m, t.rows)
    loading = 1.2e-7 * p.n * p.k + 6.4e-6 * rows_read * t.splits * steps
    gathering = 7.4e-5 * min(t.rows, p.m) * t.columns if t.splits > 1 else 0
    quantizing = 2.3 + 8e-7 * p.m * p.k
    return quantizing + soft_max(multiplying, loading) + waves * (0.72 + gathering + 7.2e-5 * area)


def choose_tiling(p: Product) -> Tiling:
    tiling = min(_UNPAIRED, key=lambda tiling: microseconds(p, tiling))
    # Pairs read less from L2, which saves power, but they start slower. So they pay only in long runs.
    paired, tiles = _PAIRED.get(tiling, tiling), _tiles_per_multiprocessor(p, tiling)
    return paired if 2 < tiles == _tiles_per_multiprocessor(p, paired) else tiling
