"""The call of attention in eight bits, and what it costs."""

import math
from typing import Any, NamedTuple

from float8.kernels.specs import TensorOrSpec
from float8.recipe import count_blocks
from float8.reference.sdpa import TILE

_SAMPLE_QUERIES, _SAMPLE_KEYS = 200, 6 * TILE + 35  # more than one block, and more tiles than any pipeline has stages


class Sdpa(NamedTuple):
    """`reference.sdpa.sdpa` describes these fields. A call has a mask or is causal, but not both."""

    query: TensorOrSpec
    key: TensorOrSpec
    value: TensorOrSpec
    mask: TensorOrSpec = None
    is_causal: bool = False
    scale: float = 1.0

    def sample(self) -> "Sdpa":
        queries, size = _SAMPLE_KEYS if self.is_causal else _SAMPLE_QUERIES, self.query.shape[3]
        key, mask = self.key.new(1, 1, _SAMPLE_KEYS, size), self.mask
        if mask is not None:
            mask = mask.new(1, queries if mask.shape[1] > 1 else 1, _SAMPLE_KEYS)
        return Sdpa(self.query.new(1, 2, queries, size), key, key, mask, self.is_causal, size**-0.5)


def real_keys(p: Any) -> int:
    """Returns how many keys come before those that causality hides from every query."""
    return min(p.key.shape[2], p.query.shape[2]) if p.is_causal else p.key.shape[2]


def microseconds(p: Sdpa, rates: tuple[float, float], block_queries: int, block_cycles: float) -> float:
    """Estimates the two products, at so many multiply-adds for each cycle and multiprocessor.

    Each block of queries also takes `block_cycles` to start and to store its results.
    """
    (batch, heads, queries, size), keys, device = p.query.shape, real_keys(p), p.query.device
    waves = batch * heads * count_blocks(queries, block_queries) / device.multiprocessors
    if p.is_causal:  # Short blocks fill the last wave.
        waves, seen = max(1, waves), keys - keys**2 / (2 * queries) + block_queries / 2
    else:
        waves, seen = math.ceil(waves), count_blocks(keys, TILE) * TILE
    return waves * (block_cycles + sum(block_queries * seen * size / rate for rate in rates)) / device.megahertz
