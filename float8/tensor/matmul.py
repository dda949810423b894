"""Products with an fp8 weight. They all end in `ops.linear`, or in a form of it for compiled inference."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from float8 import ops
from float8._compat._torch import is_fake, is_forward_mode_on, may_autocast, may_transform
from float8.autograd import is_in_gradient_formula, refuse_tangents
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.problem import MatmulOptions, Operands
from float8.kernels.kernel import aligned
from float8.kernels.registry import Explanation
from float8.kernels.specs import specs_of
from float8.recipe import Quantized, block_of
from float8.tensor import last_plan
from float8.tensor.base import UNCUT, Float8Tensor
from float8.tensor.gradients import LinearWithFp8Gradients, rounds_gradients
from float8.tensor.wrapper import FUNCTIONS, OPERATORS, TRACING, Wrapper, handles

aten = torch.ops.aten
_new: Any = tuple.__new__  # a named tuple's own constructor takes a tenth as long as a whole launch
_ALWAYS_ROUNDED = "dynamic", "static"


def linear_operands(w: Float8Tensor) -> tuple[Quantized, Tensor | None, MatmulOptions]:
    """Gives the weight of `x @ w.mT` as kernels take it, with its input scale and its options."""
    qdata, scale, recipe = w._qdata, w._scale, w._layout.recipe
    block = block_of(recipe)
    if w._layout.window != UNCUT:
        qdata, scale, block = w._shown(qdata), w._regridded(w._block), w._block
    if w._layout.transposed:
        # This sums over the weight's outputs, as a gradient does. The recipe's activations are its inputs.
        return Quantized(qdata.mT, scale.mT, (block[1], block[0])), None, MatmulOptions("none")
    options = MatmulOptions(recipe.activations, recipe.fast_accumulation, recipe.activation_cap)
    return Quantized(qdata, scale, block), w._input_scale, options


def operands_below_autograd(w: Float8Tensor) -> tuple[Quantized, Tensor | None, MatmulOptions]:
    """Returns `linear_operands` for a product that may be part of a derivative, which is never rounded."""
    weight, input_scale, options = linear_operands(w)
    if is_in_gradient_formula():
        return weight, None, MatmulOptions("none")
    if is_forward_mode_on():  # nothing tells the product of a tangent from that of a value
        if options.activations in _ALWAYS_ROUNDED:
            refuse_tangents(f"with activations={options.activations!r}, this kind of product")
        return weight, None, MatmulOptions("none")
    return weight, input_scale, options


def _autocast(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor  # type: ignore[union-attr]


def _require_dtype(x: Tensor, dtype: torch.dtype) -> None:
    if x.dtype != dtype:
        raise RuntimeError(f"the input is {x.dtype} but the weight is {dtype}; cast one of them, or use autocast")


def _cast_inputs(x: Tensor, w: Float8Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Does autocast's work, but without its copy of the weight, whose dtype is only a label."""
    if torch.is_autocast_enabled(device_type := "cpu" if x.is_meta else x.device.type):
        dtype = torch.get_autocast_dtype(device_type)
        return _autocast(x, dtype), _autocast(bias, dtype)
    _require_dtype(x, w._layout.dtype)
    return x, bias


@handles(FUNCTIONS, F.linear)
def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if type(weight) is not Float8Tensor:
        return NotImplemented
    qdata, scale = weight._qdata, weight._scale
    tensors = (input, qdata, scale) if bias is None else (input, qdata, scale, bias)
    last = last_plan.recall((weight,), bias is None, tensors)
    if last and not (input.data_ptr() | qdata.data_ptr()) % 16:
        weights = (_new(Quantized, (qdata, scale, last.block)),)
        fields = input, weights, (bias,), weight._input_scale, None, None, None, None, False
        return last.run(_new(Operands, fields))[0]
    if isinstance(input, Wrapper) or weight._qdata.ndim != 2:
        return NotImplemented
    if bias is not None and (bias.ndim != 1 or bias.shape[0] == 1 or isinstance(bias, Wrapper)):
        return NotImplemented
    if input.is_nested and input.layout == torch.strided:
        return F.linear(input, weight.dequantize(), bias)
    if is_forward_mode_on() and weight._layout.recipe.activations in _ALWAYS_ROUNDED:
        return _linear_straight_through(input, weight, bias)
    if weight._layout.fp8_gradients and rounds_gradients(weight, input):
        input, bias = _cast_inputs(input, weight, bias)
        return LinearWithFp8Gradients.apply(input, weight, bias, linear_operands(weight)[0], _linear)
    tracks_gradients = torch.is_grad_enabled()
    if (tracks_gradients and weight.requires_grad) or may_transform():
        return NotImplemented  # only torch's own formulas give the weight a gradient, carry a tangent or batch
    if may_autocast() or input.dtype != weight._layout.dtype:
        input, bias = _cast_inputs(input, weight, bias)
    operand, input_scale, options = linear_operands(weight)
    tensors = (input, qdata, scale) if bias is None else (input, qdata, scale, bias)
    if last_plan.may_skip_operator((weight,), tensors):
        biases = (None if bias is None else bias.contiguous(),)
        call = Operands(aligned(input), (operand,), biases, input_scale, options=options)
        multiply = MATMUL.plan(specs_of(call))
        if operand.qdata is qdata and call.x is input and biases[0] is bias and not qdata.data_ptr() % 16:
            last_plan.remember(weight, multiply, operand.block, bias is None, tensors)
        return multiply(call)[0]
    needs_gradient = tracks_gradients and (input.requires_grad or (bias is not None and bias.requires_grad))
    if is_fake(operand.qdata) and not (needs_gradient or torch.compiler.is_exporting()):
        return TRACING["linear"](input, operand, bias, input_scale, options)
    return ops.linear(input, operand.qdata, operand.scale, bias, input_scale, *operand.block, *options)


def _linear_straight_through(x: Tensor, w: Float8Tensor, bias: Tensor | None) -> Tensor:
    """Returns the value of the product with rounded activations, and all derivatives of the one without."""
    x, bias = _cast_inputs(x, w, bias)
    (qdata, scale, block), input_scale, options = linear_operands(w)
    value = ops.linear(x.detach(), qdata, scale, None if bias is None else bias.detach(), input_scale, *block, *options)
    unrounded = F.linear(x, w * 1, bias)  # a dense copy, which keeps the weight's own gradient and tangent
    return value + (unrounded - unrounded.detach())


@handles(FUNCTIONS, torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(input: Any, other: Any, **out: Any) -> Any:
    """Skips torch's decomposition, which for some strides repeats the weight for every entry of a batch."""
    if out or not isinstance(input, Tensor) or type(other) is not Float8Tensor:
        return NotImplemented
    return _linear(input, other.t()) if other._qdata.ndim == 2 else _bmm_with_fp8_gradients(input, other)


@handles(FUNCTIONS, torch.mm, Tensor.mm)
def _mm_with_fp8_gradients(*args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or not rounds_gradients(args[1], args[0]) or not args[0].ndim == args[1].ndim == 2:
        return NotImplemented
    return _linear(args[0], args[1].t())


@handles(FUNCTIONS, torch.bmm, Tensor.bmm)
def _bmm_with_fp8_gradients(*args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or not rounds_gradients(args[1], args[0]):
        return NotImplemented
    x, other = args
    if not (x.ndim == other.ndim == 3 and x.shape[0] == other.shape[0]):
        return NotImplemented
    x, _ = _cast_inputs(x, other, None)
    return LinearWithFp8Gradients.apply(x, w := other.mT, None, linear_operands(w)[0], _stacked_product)


def _stacked_product(x: Tensor, w: Float8Tensor, bias: None) -> Tensor:
    (qdata, scale, block), input_scale, options = linear_operands(w)
    return ops.linear(x, qdata, scale, bias, input_scale, *block, *options)


def _product(x: Tensor, w: Float8Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ w.mT + bias` below autograd."""
    _require_dtype(x, w.dtype)
    (qdata, scale, block), input_scale, options = operands_below_autograd(w)
    if qdata.ndim == 3 and len(x) == len(qdata) > 0 and qdata.stride(0) == 0:  # one weight, broadcast
        qdata, scale, input_scale = qdata[0], scale[0], None if input_scale is None else input_scale[0]
    return ops.linear(x, qdata, scale, bias, input_scale, *block, *options)


def _multiply(left: Any, right: Any, ndim: int, bias: Tensor | None = None) -> Any:
    if left.ndim != ndim or right.ndim != ndim:
        return NotImplemented
    if isinstance(right, Float8Tensor):
        return _product(left.dequantize() if isinstance(left, Wrapper) else left, right.mT, bias)  # type: ignore[arg-type]
    if isinstance(left, Float8Tensor) and bias is None:
        return _product((right.dequantize() if isinstance(right, Wrapper) else right).mT, left).mT.contiguous()
    return NotImplemented


@handles(OPERATORS, aten.mm.default)
def _mm(left: Tensor, right: Tensor) -> Any:
    return _multiply(left, right, 2)


@handles(OPERATORS, aten.bmm.default)
def _bmm(left: Tensor, right: Tensor) -> Any:
    return _multiply(left, right, 3)


@handles(OPERATORS, aten.mv.default)
def _mv(w: Tensor, vector: Tensor) -> Any:
    fits = isinstance(w, Float8Tensor) and w.ndim == 2 and vector.ndim == 1 and not isinstance(vector, Wrapper)
    return _product(vector, w) if fits else NotImplemented  # type: ignore[arg-type]


@handles(OPERATORS, aten.addmm.default)
def _addmm(addend: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    addend = addend.dequantize() if isinstance(addend, Wrapper) else addend
    if beta == 1 and alpha == 1 and addend.shape == right.shape[1:] and isinstance(right, Float8Tensor):
        return _multiply(left, right, 2, addend)
    product = _multiply(left, right, 2)
    if product is NotImplemented:
        return NotImplemented
    _require_dtype(addend, product.dtype)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add(addend.expand_as(product), alpha=beta)


@handles(FUNCTIONS, torch.addmm, Tensor.addmm)
def _addmm_with_bias(*args: Any, **kwargs: Any) -> Any:
    """Handles the call that transformers' Conv1D makes, and keeps it from autocast's copy of the weight."""
    if kwargs or len(args) != 3 or type(args[2]) is not Float8Tensor or args[1].ndim != 2 or args[2]._qdata.ndim != 2:
        return NotImplemented
    return _linear(args[1], args[2].t(), args[0])


def explain(x: Tensor, w: Float8Tensor, bias: Tensor | None = None) -> Explanation:
    """Says which kernel `F.linear(x, w, bias)` takes, and why not the others. Print the result."""
    if not isinstance(w, Float8Tensor) or w.ndim != 2:
        raise TypeError(f"explain takes a 2-D Float8Tensor as its weight, not a {type(w).__name__} {list(w.shape)}")
    x, bias = _cast_inputs(x, w, bias)
    weight, input_scale, options = linear_operands(w)
    return MATMUL.explain(Operands(x, (weight,), (bias,), input_scale, options=options))
