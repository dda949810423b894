"""The operators of the backward products in fp8.

A weight is transposed inside the operator that takes the incoming gradient. As an operator of its own, a compiler
could move that into the forward pass, and keep a second copy of every weight.
"""

from typing import Any

import torch
from torch import Tensor

from float8.kernels.gradients import products
from float8.ops.library import operator
from float8.recipe import Quantized
from float8.reference.gradients import ROW, padded_length


def _fake_quantize_columns(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    *stack, tokens, columns = x.shape
    qdata = x.new_empty((*stack, columns, padded_length(tokens)), dtype=dtype)
    return qdata, x.new_empty((*stack, columns, 1), dtype=torch.float32)


@operator("_quantize_columns(Tensor x, ScalarType dtype) -> (Tensor, Tensor)", _fake_quantize_columns)
def quantize_columns(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns x [M, K] or [E, M, K] as the weight's gradient takes it: transposed, with a scale for each column."""
    cast = products.quantize_columns(x, dtype)
    return cast.columns, cast.column_scale


def _fake_linear_gradients(grad: Tensor, qdata: Any, scale: Any, x_columns: Any, *args: Any) -> list[Tensor]:
    gradients = []
    if qdata is not None:
        gradients.append(grad.new_empty((*grad.shape[:-1], qdata.shape[-1])))
    if x_columns is not None:
        gradients.append(grad.new_empty((*grad.shape[:-2], grad.shape[-1], x_columns.shape[-2])))
    return gradients


@operator(
    "_linear_gradients(Tensor grad, Tensor? qdata, Tensor? scale, Tensor? x_columns, Tensor? x_scale, "
    "SymInt block_rows, SymInt block_columns) -> Tensor[]",
    _fake_linear_gradients,
)
def linear_gradients(
    grad: Tensor, qdata: Any, scale: Any, x_columns: Any, x_scale: Any, block_rows: int, block_columns: int
) -> list[Tensor]:
    """Returns the input's gradient if the weight is given, and then the weight's if the input's columns are."""
    weight = None if qdata is None else Quantized(qdata, scale, (block_rows, block_columns))
    columns = None if x_columns is None else Quantized(x_columns, x_scale, ROW)
    return [gradient for gradient in products.linear_gradients(grad, weight, columns) if gradient is not None]


@operator(
    "_grouped_input_gradient(Tensor grad, Tensor offsets, Tensor qdata, Tensor scale, SymInt block_rows, "
    "SymInt block_columns) -> Tensor",
    lambda grad, offsets, qdata, *args: grad.new_empty(grad.shape[0], qdata.shape[-1]),
)
def grouped_input_gradient(
    grad: Tensor, offsets: Tensor, qdata: Tensor, scale: Tensor, block_rows: int, block_columns: int
) -> Tensor:
    """Returns the gradient of `grouped_linear` by its rows."""
    offsets = offsets.to(grad.device, torch.int32).contiguous()
    return products.grouped_input_gradient(grad, offsets, Quantized(qdata, scale, (block_rows, block_columns)))


@operator(
    "_grouped_weight_gradient(Tensor grad, Tensor x, Tensor offsets, ScalarType weight_dtype) -> Tensor",
    lambda grad, x, offsets, dtype: grad.new_empty(offsets.shape[0], grad.shape[1], x.shape[1]),
    tags=[torch.Tag.cudagraph_unsafe],  # it reads the offsets on the host
)
def grouped_weight_gradient(grad: Tensor, x: Tensor, offsets: Tensor, weight_dtype: torch.dtype) -> Tensor:
    """Returns the gradient of `grouped_linear` by its experts."""
    return products.grouped_weight_gradient(grad, x, offsets, weight_dtype)
