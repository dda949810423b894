"""Rounding to fp8's values without leaving float32."""

import torch
from torch import Tensor

from float8.recipe import FORMATS

_EXPONENT_BITS = 0x7F800000


def snap_(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds in place as `reference.round_nearest` does. A CPU's casts to fp8 and back take several times as long."""
    format = FORMATS[dtype]
    values.clamp_(-format.largest, format.largest)
    binade = (
        (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=2.0 ** (1 - format.exponent_bias))
    )
    # Beside a number this large, float32 has room for only fp8's bits of the value.
    shift = 1.5 * 2.0 ** (23 - format.mantissa_bits)
    return values.add_(binade, alpha=shift).sub_(binade, alpha=shift)
