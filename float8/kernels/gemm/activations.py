"""When a product's activations are rounded to fp8, and how they reach a kernel in the form that it takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8.kernels import casts
from float8.kernels.casts.problems import Quantize
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import aligned
from float8.kernels.registry import Operation
from float8.kernels.specs import TensorOrSpec, TensorSpec
from float8.recipe import WHOLE, Quantized, activation_dtype

# "auto" gains nothing by quantizing activations for a product that only waits for its weight, or for one so small that
# the extra launch is most of its time.
FEW_ROWS = 16
_SMALL_PRODUCT_ROWS, _SMALL_PRODUCT, _SMALL_PRODUCT_ON_HOPPER = 128, 2**29, 2**28
# From here on it quantizes wherever the GPU can, so compiled code may do that ahead of the product. Groups of 32, which
# compiled code leaves alone, still follow the estimates.
MANY_ROWS = 512


def objection_to_fp8(p: Matmul) -> str | None:
    """Returns why the recipe does not let this product's activations be rounded."""
    if p.activations == "none":
        return "quantizes activations, and the recipe's are 'none'"
    if p.activations == "auto" and p.rows_per_group <= FEW_ROWS:
        return f"quantizing activations does not pay for {FEW_ROWS} rows or fewer"
    small = _SMALL_PRODUCT_ON_HOPPER if p.device.capability == 90 else _SMALL_PRODUCT
    if p.activations == "auto" and p.m <= _SMALL_PRODUCT_ROWS and p.m * p.n * p.k < small:
        return "quantizing activations does not pay for a product this small"
    return None


def quantized(p: Matmul, x: Tensor, input_scale: Tensor | None) -> Quantized:
    """Quantizes some or all of x's rows, as a matrix."""
    call = _quantizing(p, _as_matrix(x), input_scale)
    qdata, scale = casts.QUANTIZE(call)
    return Quantized(qdata, scale, call.block)


def rounded(p: Matmul, x: Tensor, input_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rounds rows of x to the values that fp8 would leave them, if the recipe demands that."""
    if not p.must_quantize_activations:
        return x
    if dtype == x.dtype:
        return casts.ROUND_TRIP(_quantizing(p, _as_matrix(x), input_scale))
    return casts.dequantize(*quantized(p, x, input_scale), dtype)


def as_fp8(p: Matmul, multiply: Multiply) -> Multiply:
    quantize_x = _plan_quantizer(p)

    def quantize_and_multiply(operands: Operands) -> list[Tensor]:
        (bias,) = operands.biases
        biases = (None if bias is None else aligned(bias),)
        return multiply(Operands(quantize_x(operands), operands.weights, biases, None, operands.offsets))

    return quantize_and_multiply


def as_rounded(p: Matmul, multiply: Multiply) -> Multiply:
    run, call_for = _plan_cast(p, casts.ROUND_TRIP)

    def round_and_multiply(operands: Operands) -> list[Tensor]:
        return multiply(operands._replace(x=run(call_for(operands)), input_scale=None))

    return round_and_multiply


def widened(p: Matmul, multiply: Multiply) -> Multiply:
    def widen_and_multiply(operands: Operands) -> list[Tensor]:
        qdata, scale, block = operands.x
        return multiply(operands._replace(x=casts.dequantize(qdata.view(p.m, p.k), scale, block, p.dtype)))

    return widen_and_multiply


def _as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _specs(p: Matmul) -> tuple[TensorSpec, TensorSpec | None]:
    """Returns those of x as a matrix, and of its stored scales. Experts have a stored scale for each row."""
    x = TensorSpec((p.m, p.k), (p.k, 1), p.dtype, p.device)
    return x, x.new(p.m if p.grouping else 1, 1, dtype=torch.float32) if p.activations == "static" else None


def _quantizing(p: Matmul, x: TensorOrSpec, scale: TensorOrSpec) -> Quantize:
    block = (1, p.block[1]) if scale is None else (1 if p.grouping else WHOLE, WHOLE)
    return Quantize(x, block, activation_dtype(p.weight.dtype), 0.0, p.activation_cap, scale)


def _plan_cast(p: Matmul, cast: Operation) -> tuple[Callable, Callable[[Operands], Quantize]]:
    """Returns the planned cast, and a function that makes its call from a product's operands."""
    problem, shape = _quantizing(p, *_specs(p)), (p.m, p.k)
    options = problem.block, problem.dtype, problem.amax_min, problem.amax_max
    has_scales_by_expert = p.activations == "static" and p.grouping

    def call_for(operands: Operands) -> Quantize:
        scale = _input_scales_of_rows(operands) if has_scales_by_expert else operands.input_scale
        return Quantize(operands.x.view(shape), *options, scale)

    return cast.plan(problem), call_for


def _plan_quantizer(p: Matmul) -> Callable[[Operands], Quantized]:
    if p.x_is_fp8:
        shape = p.m, p.k
        return lambda operands: operands.x._replace(qdata=operands.x.qdata.view(shape))
    run, call_for = _plan_cast(p, casts.QUANTIZE)

    def quantize(operands: Operands) -> Quantized:
        call = call_for(operands)
        qdata, scale = run(call)
        return Quantized(qdata, scale, call.block)

    return quantize


def _input_scales_of_rows(operands: Any) -> Tensor:
    rows = torch.arange(len(operands.x), dtype=torch.int32, device=operands.x.device)
    return operands.input_scale[torch.searchsorted(operands.offsets[:-1], rows, right=True), 0]
