"""A call's tensors without their data, which is all that choosing and planning a kernel may depend on."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels.runtime.device import Device, describe

TensorOrSpec = Any  # a Tensor in a call, and its TensorSpec in the problem that describes the call
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})
_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 131, 2**22


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: Device
    is_aligned: bool = True  # whether it starts on a 16-byte boundary

    def numel(self) -> int:
        return math.prod(self.shape)

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> "TensorSpec":
        """Returns the spec of a newly allocated tensor on the same device."""
        return TensorSpec(shape, contiguous_strides(shape), dtype or self.dtype, self.device)

    def sample(self) -> "TensorSpec":
        """Returns the spec of a matrix with the same layout, and with a small, fixed number of rows."""
        rows = max(1, min(_SAMPLE_ROWS, _SAMPLE_ELEMENTS // max(self.strides[0], 1)))
        return self._replace(shape=(rows, *self.shape[1:]))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def moved_to(card: Device, specs: Any) -> Any:
    """Returns the same nested tuples, in which the specs that describe the card's real GPU describe the card."""
    if isinstance(specs, TensorSpec):
        is_real = specs.device.handle == card.handle and not specs.device.runs_ptx
        return specs._replace(device=card) if is_real else specs
    if isinstance(specs, tuple):
        return tuple.__new__(type(specs), [moved_to(card, part) for part in specs])
    return specs


def specs_of(value: Any, device: Device | None = None) -> Any:
    """Returns the same nested tuples, with a TensorSpec for each tensor.

    The contract gives a device to pretend with.
    """
    # This runs on every call of an operator, so it passes by the named tuples' own slow constructors.
    if isinstance(value, tuple):
        return tuple.__new__(
            type(value), [part if type(part) in _SCALARS else specs_of(part, device) for part in value]
        )
    if isinstance(value, Tensor):
        fields = value.shape, value.stride(), value.dtype, device or describe(value.device), value.data_ptr() % 16 == 0
        return tuple.__new__(TensorSpec, fields)
    return value
