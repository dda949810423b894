"""Recognizes a write that takes an earlier update off again, so that it can mirror that update's rounding.

If adding rounds with the random number u and subtracting with 1 - u, the old bytes come back. With independent numbers
each pair of writes adds noise, and a hundred merges and unmerges of an adapter ruin a weight. A weight may be copied
or moved between the two, and DoRA's two updates are only nearly opposite. So writes are matched by sketches of their
values.

An update must come off in full for its numbers to be used again. Those that take turns and leave a remainder, as an
optimizer's do when it oscillates, would otherwise round that remainder away each time.
"""

import math
import threading
from typing import NamedTuple

import torch
from torch import Tensor

# A prime, so that each bucket draws on all rows and columns. Unrelated sketches of this size are never close.
_BUCKETS = 61
_REMEMBERED_WRITES = 8192
# How far apart two sketches of one thing may be, as a share of their length. Unrelated ones are 1.4 apart.
_TOLERANCE = 0.5


class Noise(NamedTuple):
    """The random numbers of one stochastic rounding."""

    seed: Tensor
    is_mirrored: bool = False


def sketch(values: Tensor) -> Tensor:
    """Returns a few sums on the host, whose distances are about those of the whole tensors."""
    flat = values.flatten()
    end = len(flat) - len(flat) % _BUCKETS
    sums = flat[:end].view(-1, _BUCKETS).sum(0)
    sums[: len(flat) - end] += flat[end:]
    return sums.cpu().double()


def slack_of(weight: Tensor, update: Tensor, copied_dtype: torch.dtype | None) -> float:
    """Returns how far the sketch of an update may be from the one that was meant.

    Copied values carry their own rounding.
    """
    share = 0.02 if copied_dtype is None else 0.1  # DoRA and OFT undo a merge only to within 5%
    return float(share * update.norm() + torch.finfo(copied_dtype or torch.float32).eps * weight.norm())


class WriteHistory:
    """The latest writes of this process. Hold `lock` from looking one up until its successor is recorded."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._noises: list[Noise] = []
        with torch.inference_mode(False):
            # For each write: the weight before, the update, and the weight after. Its pages stay unused until then.
            self._sketches = torch.empty(_REMEMBERED_WRITES, 3, _BUCKETS, dtype=torch.float64, device="cpu")
            self._slacks = self._sketches.new_empty(_REMEMBERED_WRITES)
        self._count = 0

    def undone_by(self, weight: Tensor, update: Tensor, slack: float) -> int | None:
        """Returns the place of the write whose update is this one's opposite, and is still in the weight."""
        before, updates, after = self._recorded()
        distance = (after - weight).norm(dim=1)
        limits = self._slacks[: len(updates)].clamp(min=slack).clamp_(max=_TOLERANCE * update.norm())
        is_opposite = (updates + update).norm(dim=1) < limits
        is_in_weight = (distance <= (before - weight).norm(dim=1)) & (distance <= _TOLERANCE * weight.norm())
        places = (is_opposite & is_in_weight).nonzero().flatten()
        return int(places[distance[places].argmin()]) if len(places) else None

    def mirror_of(self, place: int) -> Noise:
        seed, is_mirrored = self._noises[place]
        return Noise(seed, not is_mirrored)

    def count_without_effect(self, weight: Tensor, update: Tensor) -> int:
        """Returns how often this very update was too small to move any value of this very weight."""
        _, updates, after = self._recorded()
        return int(((updates == update) & (after == weight)).all(1).sum())

    def record(
        self, before: Tensor, update: Tensor, after: Tensor, slack: float, noise: Noise, place: int | None
    ) -> None:
        """Records a write in the place of the one that it undoes, so that redoing that one finds the same numbers."""
        if place is None:
            place, self._count = self._count % _REMEMBERED_WRITES, self._count + 1
        self._sketches[place] = torch.stack((before, update, after))
        # Once an update is off, a merely similar one may have its numbers, as an adapter that has trained meanwhile.
        self._slacks[place] = math.inf if noise.is_mirrored else slack
        self._noises[place : place + 1] = [noise._replace(seed=noise.seed.cpu())]

    def _recorded(self) -> tuple[Tensor, ...]:
        return self._sketches[: len(self._noises)].unbind(1)


HISTORY = WriteHistory()
