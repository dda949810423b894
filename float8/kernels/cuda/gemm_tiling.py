"""The tiles of gemm.cu, and the cost model that chooses among them."""

from typing import NamedTuple

from float8.kernels.entry import Product
from float8.recipe import count_blocks

STEP = 128
_SHARED_BYTES_PER_MULTIPROCESSOR = 228 * 1024


class Tiling(NamedTuple):
    rows: int
    columns: int
    shares: str | None = None  # the operand that a pair of blocks loads together: "x" or "weight"
    splits: int = 1
    resident: int = 1  # blocks on each multiprocessor
    boxes: int = 2

    @property
    def cluster_size(self) -> int:
        return 2 if self.shares else self.splits

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.rows * (2 if self.shares == "weight" else 1), self.columns * (2 if self.shares == "x" else 1)

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES_PER_MULTIPROCESSOR // self.resident - 1024  # the system keeps 1 KB for each block

    def count_clusters(self, m: int, n: int) -> int:
        return count_blocks(m, self.cluster_shape[0]) * count_blocks(n, self.cluster_shape[1])

    def threads(self, promotes: bool) -> int:
        if self.rows == 64:
            return 192
        return 384 if (self.rows // 128 + promotes) * self.columns // 2 >= 128 else 320


def choose_tiling(p: Product) -> Tiling:
    return Tiling(128, 128)
