"""What the estimates of several GPU kernels have in common, in microseconds on the product's own device."""

import math

from float8.kernels.gemm.problem import Matmul
from float8.kernels.kernel import bounded
from float8.recipe import count_blocks

MOSTLY_EMPTY_ROWS = 64  # with so few, the estimates of kernels that multiply large tiles do not hold
_LIBRARY_TILE = 128
_TILE_OVERHEAD = 320  # starting and storing a tile take as long as this much of k


def soft_max(*times: float) -> float:
    """Work that overlaps, though never perfectly."""
    return sum(time**3 for time in times) ** (1 / 3)


def moving(p: Matmul, size: float) -> float:
    """That many bytes from or to the GPU's memory."""
    return size / (0.9 * p.device.bandwidth)


def weight_bytes(p: Matmul) -> float:
    """With the scales, of the experts that have rows."""
    return p.active_groups * p.n * p.k * (1 + 4 / math.prod(bounded(p.block, (p.n, p.k))))


def quantizing(p: Matmul) -> float:
    return 2.3 + moving(p, 3.5 * p.m * p.k)


def library_product(p: Matmul, rate: float, value_bytes: int) -> float:
    """One of torch's GEMMs, at one of the device's `Rates`."""
    waves = count_blocks(count_blocks(p.m, _LIBRARY_TILE) * count_blocks(p.n, _LIBRARY_TILE), p.device.multiprocessors)
    multiplying = waves * _LIBRARY_TILE**2 * (p.k + _TILE_OVERHEAD) / (rate * p.device.megahertz)
    return 3 + soft_max(multiplying, moving(p, value_bytes * p.n * p.k))
