"""The ways in which files store a change to a weight, and what they sum to.

Every sum has a fixed order, since a matmul's or a norm's varies with the device, and the bytes would vary with it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from float8 import reference


def _largest(tensor: Tensor) -> float:
    return max(abs(extreme.item()) for extreme in torch.aminmax(tensor)) if tensor.numel() else 0.0


class LowRank(NamedTuple):
    """Holds a LoRA's two factors. For stacked experts, they are stacked too."""

    up: Tensor
    down: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.up.shape[:-1], self.down.shape[-1]

    def bound(self) -> float:
        """Returns a bound on the magnitude of its elements."""
        return self.up.shape[-1] * _largest(self.up) * _largest(self.down)

    def take(self, rows: Tensor) -> "LowRank":
        return LowRank(self.up[rows], self.down)

    def dense(self) -> Tensor:
        if self.up.ndim > 2:
            return torch.stack([LowRank(*factors).dense() for factors in zip(self.up, self.down, strict=True)])
        values = self.up.new_zeros(self.shape, dtype=torch.float32)
        for rows in reference.row_chunks(values):
            reference.add_adapters(values[rows], [(self.up, self.down, 1.0)], rows)
        return values


class Hadamard(NamedTuple):
    """Holds a LoHa's two low-rank matrices, which are multiplied element by element."""

    first: LowRank
    second: LowRank

    @property
    def shape(self) -> tuple[int, ...]:
        return self.first.shape

    def bound(self) -> float:
        return self.first.bound() * self.second.bound()

    def take(self, rows: Tensor) -> "Hadamard":
        return Hadamard(self.first.take(rows), self.second.take(rows))

    def dense(self) -> Tensor:
        return self.first.dense().mul_(self.second.dense())


class Kronecker(NamedTuple):
    """Holds a LoKr's two factors, and the rows that count, since part of a Kronecker product is not one itself."""

    left: Tensor
    right: Tensor
    rows: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), self.left.shape[1] * self.right.shape[1]

    def bound(self) -> float:
        return _largest(self.left) * _largest(self.right)

    def take(self, rows: Tensor) -> "Kronecker":
        return self._replace(rows=self.rows[rows])

    def dense(self) -> Tensor:
        left, right = self.left[self.rows // len(self.right)], self.right[self.rows % len(self.right)]
        return (left.float()[:, :, None] * right.float()[:, None]).flatten(1)


class Difference(NamedTuple):
    """Holds the change itself. That of a bias or a norm is one column."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def bound(self) -> float:
        return _largest(self.values)

    def take(self, rows: Tensor) -> "Difference":
        return Difference(self.values[rows])

    def dense(self) -> Tensor:
        return self.values.to(torch.float32, copy=True)


Change = LowRank | Hadamard | Kronecker | Difference


class Update(NamedTuple):
    """Says what one file does to one weight, seen as a matrix [outputs, inputs] or a stack of them."""

    change: Change
    scale: float  # the file's own, as alpha / rank
    magnitude: Tensor | None = None  # DoRA's norms: [outputs, 1], or [1, input channels]
    strength: float = 1.0  # the user's
    first_row: int = 0  # in a weight that fuses several layers

    @property
    def is_low_rank(self) -> bool:
        return isinstance(self.change, LowRank) and self.magnitude is None

    def bound(self) -> float:
        """Returns a bound on what it adds to a weight, and on each step on the way there."""
        change = self.change.bound() * max(abs(self.scale), 1)
        normed = 0.0 if self.magnitude is None else _largest(self.magnitude)
        return max(change, normed) * max(abs(self.strength), 1)

    def take(self, rows: Tensor) -> "Update":
        if self.magnitude is not None and self.magnitude.shape[1] > 1:
            raise ValueError("its DoRA norms run along the inputs, across layers that this model keeps apart")
        magnitude = None if self.magnitude is None else self.magnitude[rows]
        return self._replace(change=self.change.take(rows), magnitude=magnitude)


def add_updates(values: Tensor, updates: Sequence[Update]) -> Tensor:
    """Adds to a weight's wide `values`, in place. Each DoRA renormalizes the base, so that no update comes first."""
    base = values.clone() if any(update.magnitude is not None for update in updates) else values
    for update in updates:
        rows = slice(update.first_row, update.first_row + update.change.shape[-2])
        change = update.change.dense()
        if update.magnitude is None:
            change *= update.scale * update.strength
        else:
            change = _with_norms(change.mul_(update.scale).add_(base[rows]), update.magnitude)
            change.sub_(base[rows]).mul_(update.strength)
        values[..., rows, :] += change
    return values


def _with_norms(matrix: Tensor, magnitude: Tensor) -> Tensor:
    if magnitude.shape[1] == 1:
        return matrix.div_(_row_norms(matrix)).mul_(magnitude)
    channels = matrix.unflatten(1, (magnitude.shape[1], -1))  # a convolution has several columns for each
    return channels.div_(_row_norms(channels.transpose(0, 1).flatten(1))).mul_(magnitude.T).flatten(1)


def _row_norms(matrix: Tensor) -> Tensor:
    """Returns the norm of each row, summed by halves."""
    columns = matrix.shape[1]
    squares = torch.nn.functional.pad(matrix.square(), (0, 2 ** math.ceil(math.log2(columns)) - columns))
    while squares.shape[1] > 1:
        squares = torch.add(*squares.chunk(2, dim=1))
    # A CPU's float32 square root is not always the nearest, as a GPU's is. Not every device has float64.
    norms = squares.cpu().double().sqrt().float()
    return norms.clamp_(min=torch.finfo(torch.float32).tiny).to(matrix.device)
