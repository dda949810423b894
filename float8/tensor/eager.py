"""`ops.linear` without the dispatcher, for when nothing would see the operator. Here the host sets the pace."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8._torch import DisableTorchFunctionSubclass, may_autocast, may_escape_tensor_check, tensor_check
from float8.kernels import dispatch
from float8.kernels.gemm.problem import MatmulOptions, Multiply, Operands, signature
from float8.kernels.kernel import aligned
from float8.quantized import Quantized
from float8.recipe import Block
from float8.tensor.base import Float8Tensor


class LastProduct(NamedTuple):
    """Kept on a weight. A layer meets the same shape again and again, and one check then stands for all others.

    It holds no tensor, so it outlasts the weight's data, which offloading replaces on each step.
    """

    multiply: Multiply
    block: Block
    has_bias: bool
    is_alike: Callable[..., bool] | None = None


def linear(
    x: Tensor, w: Float8Tensor, bias: Any, weight: Quantized, input_scale: Any, options: MatmulOptions
) -> Tensor:
    operands = Operands(aligned(x), (weight,), (None if bias is None else bias.contiguous(),), input_scale)
    multiply = dispatch.plan(*signature(operands), options)
    if weight.qdata is w._qdata and operands.x is x and operands.biases[0] is bias and not w._qdata.data_ptr() % 16:
        is_repeat = type(w._last_product) is LastProduct and w._last_product.multiply is multiply
        tensors = (x, weight.qdata, weight.scale) if bias is None else (x, weight.qdata, weight.scale, bias)
        is_alike = tensor_check(*tensors) if is_repeat and not may_autocast() else None
        w._last_product = LastProduct(multiply, weight.block, bias is not None, is_alike)
    return multiply(operands)[0]


def repeat_last(x: Any, w: Float8Tensor, bias: Any) -> Tensor | None:
    """The product, if the call is just like the weight's last one."""
    if type(last := w._last_product) is not LastProduct:
        return None
    multiply, block, has_bias, is_alike = last
    qdata, scale = w._qdata, w._scale
    if is_alike is None or has_bias is (bias is None):
        return None
    if not (is_alike(x, qdata, scale, bias) if has_bias else is_alike(x, qdata, scale)):
        return None
    if (x.data_ptr() | qdata.data_ptr()) % 16 or may_escape_tensor_check():
        return None
    if torch.is_grad_enabled():
        with DisableTorchFunctionSubclass():  # or asking w takes as long as a launch
            if x.requires_grad or w.requires_grad or (has_bias and bias.requires_grad):
                return None
    return multiply(Operands(x, (Quantized(qdata, scale, block),), (bias,), w._input_scale))[0]
