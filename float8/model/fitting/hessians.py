"""XᵀX of the inputs X that weights meet. Weights that meet the same inputs share one."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Matrix(NamedTuple):
    name: str  # of a weight
    expert: int


class Hessians:
    def __init__(self) -> None:
        # Each input is added once, to the sum of the set of matrices that met it.
        self._sums: dict[tuple[Matrix, ...], Tensor] = {}
        self._samples: collections.Counter[tuple[Matrix, ...]] = collections.Counter()
        self._latest: Tensor | None = None
        self._met_by: list[Matrix] = []

    def record(self, name: str, expert: int | None, rows: Tensor) -> None:
        if expert is None:
            return
        latest = self._latest
        # By value, since each layer sees its own view or cast of a shared input.
        if latest is None or (latest.device, latest.dtype) != (rows.device, rows.dtype) or not latest.equal(rows):
            self._add_latest()
            self._latest = rows.clone()  # the model may yet write to it
        if Matrix(name, expert) not in self._met_by:
            self._met_by.append(Matrix(name, expert))

    def _add_latest(self) -> None:
        if (rows := self._latest) is None:
            return
        key, self._latest, self._met_by = tuple(self._met_by), None, []
        if key not in self._sums:
            self._sums[key] = rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float32)
        self._samples[key] += len(rows)
        with torch.autocast(rows.device.type, enabled=False):
            if rows.is_cuda and rows.itemsize == 2:  # the same sums from tensor cores, ten times as fast
                self._sums[key] += torch.mm(rows.T, rows, out_dtype=torch.float32)
            else:
                rows = rows.float()
                self._sums[key].addmm_(rows.T, rows)

    def drain(self) -> Iterator[tuple[list[Matrix], Tensor, int]]:
        """Each set of matrices with the same inputs, their Hessian, and its count of rows. None is kept for longer."""
        self._add_latest()
        keys_of, sharers = collections.defaultdict(list), collections.defaultdict(list)
        for key in self._sums:
            for matrix in key:
                keys_of[matrix].append(key)
        for matrix, own in keys_of.items():
            sharers[tuple(own)].append(matrix)
        uses = collections.Counter(key for keys in sharers for key in keys)

        def take(key: tuple[Matrix, ...]) -> Tensor:
            uses[key] -= 1
            return self._sums[key].clone() if uses[key] else self._sums.pop(key)

        for keys, matrices in sharers.items():
            hessian = take(keys[0])
            for key in keys[1:]:
                hessian += take(key)
            yield matrices, hessian, sum(self._samples[key] for key in keys)
