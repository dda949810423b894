"""The tiles of decode.cu, and the cost model that chooses among them."""

from typing import NamedTuple

from float8.kernels.cuda.compiler import shared_bytes_per_block
from float8.kernels.entry import Product
from float8.recipe import count_blocks

CHUNK = 64
_MOST_STAGES = 5  # with more bytes in flight the memory is no faster, and the first ones arrive later


class Tiling(NamedTuple):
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

    def count_blocks(self, p: Product) -> int:
        return count_blocks(p.n, self.rows) * count_blocks(p.m, 8 * self.x_tiles)

    def stages(self, p: Product) -> int:
        """The length of the ring, or 0 if the sums have no room."""
        # Registers: block scales need unscaled sums too, and only for sm90 does the compiler fit the largest tiles.
        most_tiles = (24, 16) if p.device.capability == 90 else (16, 12)
        if self.tiles * self.x_tiles > most_tiles[p.has_block_scales]:
            return 0
        room = shared_bytes_per_block(p.device, self.resident)
        if 4 * (self.k_warps * 8 * self.x_tiles * (self.rows + 4) + 2 * self.rows) > room:
            return 0
        scales = 4 * self.k_warps * self.rows if p.has_block_scales else 128
        return min(_MOST_STAGES, room // (CHUNK * self.k_warps * (self.rows + 16 * self.x_tiles) + scales))


# Of equal costs the first wins. Fewer resident blocks have longer rings.
_SHAPES_BY_X_TILES = {
    1: [(1, 1, 8, 2), (1, 1, 8, 3), *((1, 1, 4, resident) for resident in range(3, 8)), (1, 2, 4, 4)],
    2: [(1, 1, 8, 2), (1, 1, 8, 3), (1, 1, 4, 3), (1, 1, 4, 5), (2, 1, 4, 2), (2, 1, 4, 3), (2, 1, 4, 4), (2, 1, 8, 1)],
    4: [(1, 1, 8, 1), (2, 1, 8, 1), (3, 1, 8, 1), (2, 1, 4, 2), (2, 1, 4, 3), (4, 1, 4, 2)],
    8: [(2, 1, 8, 1), (3, 1, 8, 1), (2, 1, 4, 2), (3, 1, 4, 2), (2, 4, 1, 2)],
}
TILINGS = [Tiling(x_tiles, *shape) for x_tiles, shapes in _SHAPES_BY_X_TILES.items() for shape in shapes]


def candidates(p: Product) -> list[Tiling]:
    """Those that fit the GPU, and take x in one to four groups with little of them empty."""
    x_tiles = count_blocks(p.m, 8)
    return [t for t in TILINGS if x_tiles / 4 <= t.x_tiles < 2 * x_tiles and t.stages(p) >= 2]


def microseconds(p: Product, t: Tiling) -> float:
    """Fitted to an H200. benchmarks/tilings.py shows how far its choices are from the best."""
    blocks = count_blocks(t.count_blocks(p), p.device.multiprocessors)  # on the busiest multiprocessor
    waves = count_blocks(blocks, t.resident)
    warp_step = t.tiles * (0.0134 + 0.00215 * t.x_tiles) + 0.003 * t.x_tiles + 0.0044
    # Latency costs each wave as much as a few more warps would.
    multiplying = count_blocks(p.k, CHUNK * t.k_warps) * warp_step * (blocks * t.warps + 4.7 * waves)
    finishing = 1.29 * waves + 0.00102 * blocks * t.rows * t.x_tiles * t.k_warps
    return multiplying + finishing


def choose_tiling(p: Product, k_warps: int | None = None) -> Tiling:
    allowed = (tiling for tiling in candidates(p) if k_warps in (None, tiling.k_warps))
    return min(allowed, key=lambda tiling: microseconds(p, tiling))
