"""A mixture of experts without the dispatcher, as eager.py has a product."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from float8._torch import (
    DisableTorchFunctionSubclass,
    may_autocast,
    may_escape_tensor_check,
    may_observe_operators,
    may_transform,
    never_a_compiled_frame,
    tensor_check,
)
from float8.kernels.experts import mixture
from float8.kernels.gemm.problem import MatmulOptions
from float8.quantized import Quantized
from float8.recipe import Block
from float8.routing import Activation
from float8.tensor.base import Float8Tensor, Layout


class LastMixture(NamedTuple):
    """Kept on a mixture's first stack. It holds no tensor, so each call reads the stacks as they are then."""

    mix: mixture.Mix
    block: Block
    layouts: tuple[Layout, Layout]
    form: tuple  # which stacks have biases, and the operator's last arguments
    is_alike: Callable[..., bool]


def _parts(up: Float8Tensor, down: Float8Tensor, up_bias: Any, down_bias: Any) -> list[Tensor]:
    optional = up._input_scale, down._input_scale, up_bias, down_bias
    return [up._qdata, down._qdata, up._scale, down._scale, *[each for each in optional if each is not None]]


def first_mixture(
    inputs: tuple[Tensor, Tensor, Tensor],
    stacks: tuple[Float8Tensor, Float8Tensor],
    experts: tuple[mixture.Experts, mixture.Experts],
    options: MatmulOptions,
    form: tuple[bool, str, bool],
) -> Tensor | None:
    """The result of `_experts`, if nothing would see its operator and the kernels take every tensor as it is."""
    (x, ids, _), (up, down), (first, second) = inputs, stacks, experts
    tensors = *inputs, *_parts(up, down, first.bias, second.bias)
    if any(type(each) not in (Tensor, Parameter) or each.is_meta or each.is_neg() for each in tensors):
        return None
    if may_observe_operators() or may_transform() or may_autocast() or _needs_gradient(up, down, *tensors):
        return None
    is_as_stored = first.weight.qdata is up._qdata and second.weight.qdata is down._qdata
    is_contiguous = all(each is None or each.is_contiguous() for each in (*inputs, first.bias, second.bias))
    has_own_dtypes = x.dtype == up._layout.dtype and ids.dtype == torch.int64
    if not (is_as_stored and is_contiguous and has_own_dtypes and _are_aligned(x, up, down)):
        return None
    mix = mixture.plan(*inputs, first, second, Activation(*form[1:]), options)
    if is_alike := tensor_check(*tensors):
        has_biases = first.bias is not None, second.bias is not None
        up._last_product = LastMixture(mix, first.weight.block, (up._layout, down._layout), has_biases + form, is_alike)
    return mix(*inputs, first, second)


def _needs_gradient(*tensors: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    with DisableTorchFunctionSubclass():
        return any(each.requires_grad for each in tensors)


def _are_aligned(x: Tensor, up: Float8Tensor, down: Float8Tensor) -> bool:
    return not (x.data_ptr() | up._qdata.data_ptr() | down._qdata.data_ptr()) % 16


@never_a_compiled_frame
def repeat_mixture(
    x: Tensor, ids: Tensor, weights: Tensor, up: Any, down: Any, up_bias: Any, down_bias: Any, *form: Any
) -> Tensor | None:
    """The result of `_experts`, if the call is just like the stacks' last one."""
    if type(last := up._last_product) is not LastMixture:
        return None
    mix, block, layouts, last_form, is_alike = last
    if (up._layout, down._layout) != layouts or (up_bias is not None, down_bias is not None, *form) != last_form:
        return None
    parts = _parts(up, down, up_bias, down_bias)
    if not (is_alike(x, ids, weights, *parts) and _are_aligned(x, up, down)):
        return None
    if may_escape_tensor_check() or _needs_gradient(x, weights, up, down, *parts):
        return None
    first = mixture.Experts(Quantized(up._qdata, up._scale, block), up_bias, up._input_scale)
    second = mixture.Experts(Quantized(down._qdata, down._scale, block), down_bias, down._input_scale)
    return mix(x, ids, weights, first, second)
