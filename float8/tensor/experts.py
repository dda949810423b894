"""Grouped products with stacked experts. Only the experts that have rows are read."""

import itertools
from typing import Any

import torch
from torch import Tensor

from float8 import ops
from float8.tensor.base import Float8Tensor
from float8.tensor.matmul import linear_operands
from float8.tensor.wrapper import OPERATORS, Wrapper, handles

aten = torch.ops.aten


def _can_read_offsets(offsets: Tensor) -> bool:
    return not (offsets.is_cuda and torch.cuda.is_current_stream_capturing())


@torch.library.custom_op("float8::grouped_linear", mutates_args=())
def grouped_linear(
    x: Tensor,
    offsets: Tensor,
    qdata: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    block_rows: int,
    block_columns: int,
    activations: str,
    fast_accumulation: bool,
    activation_cap: float | None,
) -> Tensor:
    """Rows of x [M, K] times experts [E, N, K]. Each expert's rows end at its offset; any rows left give zeros."""
    options = (block_rows, block_columns, activations, fast_accumulation, activation_cap)
    out = x.new_zeros(len(x), qdata.shape[1])

    def multiply(rows: Tensor, expert: Any) -> Tensor:
        own_input_scale = None if input_scale is None else input_scale[expert]
        return ops.linear(
            rows, qdata.view(torch.uint8)[expert].view(qdata.dtype), scale[expert], None, own_input_scale, *options
        )

    if _can_read_offsets(offsets):
        for expert, (start, stop) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            if start < stop:
                out[start:stop] = multiply(x[start:stop], expert)
        return out

    # A CUDA graph must do the same work whatever the routing: a product for each row, or else for each expert.
    owners = torch.searchsorted(offsets, torch.arange(len(x), device=x.device), right=True)
    if len(x) < len(qdata):
        for row, expert in enumerate(owners.clamp(max=len(qdata) - 1)[:, None]):
            out[row] = multiply(x[None, None, row], expert)[0, 0]
        return out.masked_fill_(owners[:, None] == len(qdata), 0)
    for expert in range(len(qdata)):
        torch.where(owners[:, None] == expert, multiply(x, expert), out, out=out)
    return out


grouped_linear.register_fake(lambda x, offsets, qdata, *args: x.new_empty(x.shape[0], qdata.shape[1]))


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
    qdata, scale, input_scale, options = linear_operands(w.mT)
    return grouped_linear(x, offs, qdata, scale, input_scale, *options)
