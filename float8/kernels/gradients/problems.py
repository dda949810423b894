"""The calls of the backward pass's casts. Each has the arguments of its reference, in their order."""

from typing import NamedTuple

import torch

from float8.kernels.specs import TensorOrSpec, TensorSpec

_SAMPLE_ROWS, _SAMPLE_COLUMNS, _SAMPLE_MATRICES = 131, 272, 3


def _small_stack(spec: TensorSpec, rows: int) -> TensorSpec:
    """Returns a few small matrices of more than one tile, whose rows are aligned as these are."""
    *stack, _, columns = spec.shape
    stack = [_SAMPLE_MATRICES] if stack else []
    return spec.new(*stack, rows, _SAMPLE_COLUMNS + columns % 16)._replace(is_aligned=spec.is_aligned)


class Transpose(NamedTuple):
    qdata: TensorOrSpec  # [N, K] or [E, N, K]

    def sample(self) -> "Transpose":
        return Transpose(_small_stack(self.qdata, 144))


class QuantizeScaledRows(NamedTuple):
    x: TensorOrSpec  # contiguous [M, N]
    dtype: torch.dtype
    factors: TensorOrSpec  # contiguous float32 [N], or with offsets [E, N]
    offsets: TensorOrSpec = None  # contiguous int32 [E]

    def sample(self) -> "QuantizeScaledRows":
        if self.offsets is None:
            return self._replace(x=self.x.sample())
        # Random offsets need not rise. Of two, only the first is read.
        factors = self.factors._replace(shape=(2, self.x.shape[1]))
        return QuantizeScaledRows(self.x.sample(), self.dtype, factors, self.offsets.new(2))


class QuantizeColumns(NamedTuple):
    x: TensorOrSpec  # contiguous [M, N] or [E, M, N]
    dtype: torch.dtype
    factors: TensorOrSpec = None  # contiguous float32 [N] or [E, N]

    def sample(self) -> "QuantizeColumns":
        x = _small_stack(self.x, _SAMPLE_ROWS)
        factors = self.factors and self.factors.new(*x.shape[:-2], x.shape[-1])
        return QuantizeColumns(x, self.dtype, factors)
