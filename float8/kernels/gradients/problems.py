"""The calls of the backward pass's casts. Each has the arguments of its reference, in their order."""

from typing import NamedTuple

import torch

from float8.kernels.specs import TensorOrSpec, TensorSpec, contiguous_strides

_SAMPLE_ROWS, _SAMPLE_COLUMNS, _SAMPLE_MATRICES = 131, 272, 3


def _small_stack(spec: TensorSpec, rows: int) -> TensorSpec:
    """Returns a few small matrices of more than one tile, whose rows are aligned as these are."""
    *stack, _, columns = spec.shape
    stack = [_SAMPLE_MATRICES] if stack else []
    return spec.new(*stack, rows, _SAMPLE_COLUMNS + columns % 16)._replace(is_aligned=spec.is_aligned)


class Transpose(NamedTuple):
    qdata: TensorOrSpec  # [N, K] or [E, N, K]
    row_scale: TensorOrSpec = None  # contiguous float32 [N] or [E, N]

    def sample(self) -> "Transpose":
        qdata = _small_stack(self.qdata, 144)
        return Transpose(qdata, self.row_scale and self.row_scale.new(*qdata.shape[:-1]))


class QuantizeScaledRows(NamedTuple):
    x: TensorOrSpec  # contiguous [M, N]
    dtype: torch.dtype
    factors: TensorOrSpec  # contiguous float32 [N], or with offsets [E, N]
    offsets: TensorOrSpec = None  # contiguous int32 [E]

    def sample(self) -> "QuantizeScaledRows":
        # A single row counts as contiguous whatever its stride is, which the sample's rows must not inherit.
        x = self.x._replace(strides=contiguous_strides(self.x.shape)).sample()
        if self.offsets is None:
            return self._replace(x=x)
        # Random offsets need not rise. Of two, only the first is read.
        factors = self.factors.new(2, x.shape[1])._replace(is_aligned=self.factors.is_aligned)
        return QuantizeScaledRows(x, self.dtype, factors, self.offsets.new(2))


class QuantizeColumns(NamedTuple):
    x: TensorOrSpec  # contiguous [M, N] or [E, M, N]
    dtype: torch.dtype
    factors: TensorOrSpec = None  # contiguous float32 [N] or [E, N]

    def sample(self) -> "QuantizeColumns":
        x = _small_stack(self.x, _SAMPLE_ROWS)
        factors = self.factors and self.factors.new(*x.shape[:-2], x.shape[-1])
        return QuantizeColumns(x, self.dtype, factors)
