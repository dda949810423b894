"""Products with stacked experts: grouped rows, and a whole mixture from routed tokens to summed outputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8 import ops
from float8._compat._torch import grouped_mm, is_forward_mode_on, may_autocast, may_transform, never_a_compiled_frame
from float8.autograd import refuse_tangents
from float8.kernels.experts.mixture import MIXTURE
from float8.kernels.experts.problems import Experts, Mixture
from float8.kernels.gemm.problem import MatmulOptions
from float8.kernels.specs import specs_of
from float8.recipe import Quantized
from float8.reference import routing
from float8.tensor import last_plan
from float8.tensor.base import Float8Tensor
from float8.tensor.gradients import GroupedWithFp8Gradients, rounds_gradients
from float8.tensor.matmul import linear_operands, operands_below_autograd
from float8.tensor.wrapper import FUNCTIONS, OPERATORS, Wrapper, handles

aten = torch.ops.aten


def _multiplies_by_experts(x: Tensor, w: Any, offs: Any, bias: Any, out_dtype: Any) -> bool:
    """Tells whether these arguments of `grouped_mm` ask for a plain product of dense rows with fp8 experts."""
    fits = type(w) is Float8Tensor and w.ndim == 3 and not isinstance(x, Wrapper) and x.dtype == w.dtype
    if not fits or bias is not None or out_dtype not in (None, x.dtype):
        return False
    if offs is None:
        return x.ndim == 3
    return x.ndim == 2 and x.shape[1] == w.shape[1] and offs.shape == w.shape[:1]


@handles(OPERATORS, aten._grouped_mm.default)
def _grouped_mm(x: Tensor, w: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    if not _multiplies_by_experts(x, w, offs, bias, out_dtype):
        return NotImplemented
    if offs is None:
        return torch.bmm(x, w)
    (qdata, scale, block), input_scale, options = operands_below_autograd(w.mT)  # type: ignore[arg-type]
    return ops.grouped_linear(x, offs, qdata, scale, input_scale, *block, *options)


@handles(OPERATORS, "transformers::grouped_mm_fallback")
def _grouped_mm_of_transformers(*args: Any, **kwargs: Any) -> Any:
    """Handles what transformers uses for torch's operator on old GPUs, and in compiled code beyond bfloat16."""
    if is_forward_mode_on():  # it has already dropped any tangent
        refuse_tangents("a grouped product")
    return _grouped_mm(*args, **kwargs)


@handles(FUNCTIONS, grouped_mm)
def grouped_mm_with_fp8_gradients(
    input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    x, w = input, mat2  # a caller may use torch's names for them
    if not (rounds_gradients(w, x) and _multiplies_by_experts(x, w, offs, bias, out_dtype)):
        return NotImplemented
    if offs is None:
        return torch.bmm(x, w)
    experts = w.mT
    return GroupedWithFp8Gradients.apply(x, experts, offs, *linear_operands(experts))


def _operands(w: Float8Tensor, transposed: bool) -> tuple[Quantized, Tensor | None, MatmulOptions]:
    """Returns a stack as kernels take it. A transposed stack is [experts, in, out]."""
    return linear_operands(w._with(transposed=not w._layout.transposed) if transposed else w)


@handles(OPERATORS, torch.ops.float8._grouped_experts.default)
def _grouped_experts(x: Tensor, offsets: Tensor, w: Float8Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    (qdata, scale, block), input_scale, options = _operands(w, transposed)
    return ops.grouped_linear(x, offsets, qdata, scale, input_scale, *block, *options, bias)


def _as_last_plan_sees_it(
    x: Tensor, ids: Tensor, weights: Tensor, up: Any, down: Any, up_bias: Any, down_bias: Any, form: tuple
) -> tuple[tuple[Tensor, ...], tuple]:
    optional = [each for each in (up._input_scale, down._input_scale, up_bias, down_bias) if each is not None]
    tensors = x, ids, weights, up._qdata, down._qdata, up._scale, down._scale, *optional
    return tensors, (form, up._layout, down._layout, up_bias is None, down_bias is None)


def _are_aligned(x: Tensor, up: Float8Tensor, down: Float8Tensor) -> bool:
    return not (x.data_ptr() | up._qdata.data_ptr() | down._qdata.data_ptr()) % 16


def _is_as_kernels_take_it(call: Mixture, up: Float8Tensor, down: Float8Tensor) -> bool:
    if may_transform() or may_autocast() or call.x.dtype != up._layout.dtype or call.ids.dtype != torch.int64:
        return False
    is_as_stored = call.up.weight.qdata is up._qdata and call.down.weight.qdata is down._qdata
    inputs = call.x, call.ids, call.weights, call.up.bias, call.down.bias
    return (
        is_as_stored and all(each is None or each.is_contiguous() for each in inputs) and _are_aligned(call.x, up, down)
    )


@never_a_compiled_frame
def repeat_mixture(
    x: Tensor, ids: Tensor, weights: Tensor, up: Any, down: Any, up_bias: Any, down_bias: Any, *form: Any
) -> Tensor | None:
    """Returns the result of `_experts`, if the call is just like the stacks' last one."""
    tensors, whole_form = _as_last_plan_sees_it(x, ids, weights, up, down, up_bias, down_bias, form)
    if not ((last := last_plan.recall((up, down), whole_form, tensors)) and _are_aligned(x, up, down)):
        return None
    first = Experts(Quantized(up._qdata, up._scale, last.block), up_bias, up._input_scale)
    second = Experts(Quantized(down._qdata, down._scale, last.block), down_bias, down._input_scale)
    return last.run(Mixture(x, ids, weights, first, second))


@handles(OPERATORS, torch.ops.float8._experts.default)
def _experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Float8Tensor,
    down: Float8Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    transposed: bool,
    function: str,
    gated: bool,
) -> Tensor:
    form = transposed, function, gated
    if (out := repeat_mixture(x, ids, weights, up, down, up_bias, down_bias, *form)) is not None:
        return out
    (first, first_scale, options), (second, second_scale, others) = (_operands(w, transposed) for w in (up, down))
    if (first.block, options) == (second.block, others):
        experts = Experts(first, up_bias, first_scale), Experts(second, down_bias, second_scale)
        call = Mixture(x, ids, weights, *experts, routing.Activation(function, gated), options)
        tensors, whole_form = _as_last_plan_sees_it(x, ids, weights, up, down, up_bias, down_bias, form)
        if last_plan.may_skip_operator((up, down), tensors) and _is_as_kernels_take_it(call, up, down):
            last_plan.remember(up, run := MIXTURE.plan(specs_of(call)), first.block, whole_form, tensors)
            return run(call)
        stacks = [first.qdata, second.qdata], [first.scale, second.scale], [up_bias, down_bias]
        input_scales = [first_scale, second_scale]
        return ops.mixture_of_experts(x, ids, weights, *stacks, input_scales, function, gated, *first.block, *options)
    rows, positions, offsets = ops.sort_rows(x, ids, len(first.qdata))
    rows = routing.activate(
        _grouped_experts(rows, offsets, up, up_bias, transposed), routing.Activation(function, gated)
    )
    return ops.weighted_sum(_grouped_experts(rows, offsets, down, down_bias, transposed), weights, positions)


def _above_autograd(handler: Callable[..., Tensor], *arguments: Any) -> Any:
    """Runs the handler unless a stack may have a derivative, which taking it apart would lose."""
    stacks = [argument for argument in arguments if type(argument) is Float8Tensor]
    if is_forward_mode_on() or (torch.is_grad_enabled() and any(stack.requires_grad for stack in stacks)):
        return NotImplemented
    return handler(*arguments)


FUNCTIONS[torch.ops.float8._grouped_experts.default] = functools.partial(_above_autograd, _grouped_experts)
FUNCTIONS[torch.ops.float8._experts.default] = functools.partial(_above_autograd, _experts)
