"""XᵀX of the inputs X that weights meet. Weights that meet the same inputs share one."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Matrix(NamedTuple):
    name: str  # of a weight
    expert: int


@dataclass(eq=False)
class _Sum:
    matrices: list[Matrix]  # that have met the same inputs so far
    hessian: Tensor
    samples: int


class Hessians:
    """Sums XᵀX over the inputs X of each matrix. It holds at most one sum for each, however many inputs there are."""

    def __init__(self) -> None:
        self._sums: dict[Matrix, _Sum] = {}
        self._latest: Tensor | None = None
        self._met_by: dict[Matrix, None] = {}  # in the order in which they met it

    def record(self, name: str, expert: int | None, rows: Tensor) -> None:
        if expert is None:
            return
        latest = self._latest
        # By value, since each layer sees its own view or cast of a shared input.
        if latest is None or (latest.device, latest.dtype) != (rows.device, rows.dtype) or not latest.equal(rows):
            self._add_latest()
            self._latest = rows.clone()  # the model may yet write to it
        self._met_by[Matrix(name, expert)] = None

    def _add_latest(self) -> None:
        if (rows := self._latest) is None:
            return
        by_sum: dict[_Sum | None, list[Matrix]] = collections.defaultdict(list)
        for matrix in self._met_by:
            by_sum[self._sums.get(matrix)].append(matrix)
        for total, matrices in by_sum.items():
            if total is None:
                total = _Sum(matrices, rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float32), 0)
            elif len(matrices) < len(total.matrices):  # they part from the others here
                total.matrices = [matrix for matrix in total.matrices if matrix not in self._met_by]
                total = _Sum(matrices, total.hessian.clone(), total.samples)
            self._sums.update(dict.fromkeys(matrices, total))
            total.samples += len(rows)
            _add_products(total.hessian, rows)
        self._latest, self._met_by = None, {}

    def drain(self) -> Iterator[tuple[list[Matrix], Tensor, int]]:
        """Yields and forgets each set of matrices with the same inputs, with their Hessian and its count of rows."""
        self._add_latest()
        sums, self._sums = collections.deque(dict.fromkeys(self._sums.values())), {}
        while sums:
            total = sums.popleft()
            yield total.matrices, total.hessian, total.samples


def _add_products(hessian: Tensor, rows: Tensor) -> None:
    with torch.autocast(rows.device.type, enabled=False):
        if rows.is_cuda and rows.itemsize == 2:  # the same sums from tensor cores, ten times as fast
            hessian += torch.mm(rows.T, rows, out_dtype=torch.float32)
        else:
            rows = rows.float()
            hessian.addmm_(rows.T, rows)
