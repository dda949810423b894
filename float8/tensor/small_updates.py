"""`w.copy_(w + delta)` and `w.data = w + delta` look like replacements, as in PEFT's DoRA and OFT merges.

Rounding to nearest would undo most of a small `delta`. Only the values can show that this is what they are.
"""

import torch
from torch import Tensor

from float8 import ops
from float8.recipe import DENSE_DTYPES
from float8.tensor.base import Float8Tensor
from float8.tensor.wrapper import Wrapper, is_tracing

# As a share of the weight's norm. Rounding to nearest keeps all of a larger change, and with less noise.
_SMALL = 0.1


def small_update(w: Float8Tensor, values: Tensor) -> Tensor | None:
    """`values - w` in float32, if that is small, and these are not just the values that w was quantized from."""
    is_dense = values.dtype in DENSE_DTYPES and not isinstance(values, Wrapper)
    if (
        not is_dense
        or (values.shape, values.device) != (w.shape, w.device)
        or w.is_meta
        or not w.numel()
        or is_tracing()
    ):
        return None
    before = w.dequantize(torch.float32)
    unit = w._scale.max()  # keeps the squares of tiny or huge values in range
    update = values.detach().float() - before
    if not 0 < (update / unit).norm() < _SMALL * before.div_(unit).norm():
        return None
    old = w._without_window()
    matrices = old._oriented(values.detach()).reshape(old._qdata.shape)
    qdata, scale = ops.quantize(matrices, old._qdata.dtype, *old._block, None, None, None, None)
    is_origin = torch.equal(scale, old._scale) and torch.equal(qdata.view(torch.uint8), old._qdata.view(torch.uint8))
    return None if is_origin else update
