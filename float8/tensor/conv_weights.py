"""A convolution's weight [out, in, *kernel]: a matrix [out, in * kernel] that shows its columns as several dimensions.

It only saves memory. Whatever is not handled here, the convolution included, reads a dequantized copy.
"""

from typing import Any

import torch
from torch import Tensor

from float8.tensor import copies, writes  # noqa: F401  # they register the handlers that are shared here
from float8.tensor.base import Float8ConvWeight
from float8.tensor.views import view_columns
from float8.tensor.wrapper import OPERATORS, handles

aten = torch.ops.aten

_COPIES = (aten.clone, aten._to_copy, aten.empty_like, aten._pin_memory)
for _op in (*_COPIES, aten.detach, aten.alias, aten.is_pinned, aten.record_stream):
    Float8ConvWeight._operators[_op.default] = OPERATORS[_op.default]

handles(Float8ConvWeight._operators, aten.view.default, aten._unsafe_view.default)(view_columns)


@handles(Float8ConvWeight._operators, aten.copy_.default)
def _copy(w: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(w, Float8ConvWeight) or source.shape != w.shape:
        return NotImplemented
    w._with(columns=()).copy_(source.flatten(1), non_blocking)
    return w
