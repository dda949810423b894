"""A convolution's filters [out, in, *kernel]: a matrix [out, in * kernel] that shows its columns as several dimensions.

They only save memory. Whatever is not handled here, the convolution included, reads a dequantized copy.
"""

from typing import Any

import torch
from torch import Tensor

from float8.tensor import copies, writes  # noqa: F401  # they register the handlers that filters share
from float8.tensor.base import Float8Filters
from float8.tensor.views import regroup_columns
from float8.tensor.wrapper import OPERATORS, handles

aten = torch.ops.aten

for _op in (
    *(aten.detach, aten.alias, aten.clone, aten._to_copy, aten.empty_like),
    *(aten._pin_memory, aten.is_pinned, aten.record_stream),
):
    Float8Filters._operators[_op.default] = OPERATORS[_op.default]

handles(Float8Filters._operators, aten.view.default, aten._unsafe_view.default)(regroup_columns)


@handles(Float8Filters._operators, aten.copy_.default)
def _copy(w: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(w, Float8Filters) or source.shape != w.shape:
        return NotImplemented
    w._with(columns=()).copy_(source.flatten(1), non_blocking)
    return w
