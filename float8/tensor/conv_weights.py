"""A convolution's weight [out, in, *kernel]: a matrix [out, in * kernel] that shows its columns as several dimensions.

It only saves memory. Whatever is not handled here, the convolution included, reads a dequantized copy.
"""

from typing import Any

import torch
from torch import Tensor

from float8.tensor import as_strided, copies, writes  # noqa: F401  # they register the handlers that are shared here
from float8.tensor.base import Float8ConvWeight
from float8.tensor.dense_view import weight_from_bucket
from float8.tensor.views import view_columns
from float8.tensor.wrapper import OPERATORS, handles

aten = torch.ops.aten

# The handlers that do not take the last two dimensions for the matrix.
_SHARED = (
    *(aten.detach.default, aten.alias.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default),
    *(aten.clone.default, aten._to_copy.default, aten.empty_like.default),
    *(aten._pin_memory.default, aten.is_pinned.default, aten.record_stream.default),
    *(aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default),
    *(aten._reshape_alias.default, aten.is_set_to.default, aten._foreach_copy_.default, *writes.BATCH_NORMS),
)
Float8ConvWeight._operators.update({op: OPERATORS[op] for op in _SHARED})

handles(Float8ConvWeight._operators, aten.view.default, aten._unsafe_view.default)(view_columns)


@handles(Float8ConvWeight._operators, aten.copy_.default)
def _copy(w: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(w, Float8ConvWeight) or source.shape != w.shape:
        return NotImplemented
    if (received := weight_from_bucket(source, w.shape)) is not None:
        source = received
    matrix = source._with(columns=()) if isinstance(source, Float8ConvWeight) else source.flatten(1)
    w._with(columns=()).copy_(matrix, non_blocking)
    return w
