"""Grouped products with stacked experts."""

from typing import Any

import torch
from torch import Tensor

from float8 import ops
from float8.tensor.base import Float8Tensor
from float8.tensor.matmul import linear_operands
from float8.tensor.wrapper import OPERATORS, Wrapper, handles

aten = torch.ops.aten


# transformers takes its own op instead of torch's when it compiles anything but bfloat16.
@handles(OPERATORS, aten._grouped_mm.default, "transformers::grouped_mm_fallback")
def _grouped_mm(x: Tensor, w: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    fits = type(w) is Float8Tensor and w.ndim == 3 and not isinstance(x, Wrapper) and x.dtype == w.dtype
    if not fits or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    if offs is None:
        return torch.bmm(x, w) if x.ndim == 3 else NotImplemented
    if x.ndim != 2 or x.shape[1] != w.shape[1] or offs.shape != w.shape[:1]:
        return NotImplemented
    (qdata, scale, block), input_scale, options = linear_operands(w.mT)
    return ops.grouped_linear(x, offs, qdata, scale, input_scale, *block, *options)
