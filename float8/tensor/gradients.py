"""Autograd for the products of a weight whose gradients are set to fp8. The forward product stays what it was."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8 import ops
from float8._compat import _torch
from float8.kernels.gemm.problem import MatmulOptions
from float8.recipe import Quantized, activation_dtype
from float8.tensor.base import Float8Tensor
from float8.tensor.wrapper import Wrapper, is_tracing


def rounds_gradients(w: Any, x: Any) -> bool:
    """Tells whether autograd is to record this product with fp8 gradients.

    torch.func and forward mode need torch's own formulas, and an exported program stores no setting of a run.
    """
    if type(w) is not Float8Tensor or not w._layout.fp8_gradients or not torch.is_grad_enabled():
        return False
    if type(x) is not Tensor and (not isinstance(x, Tensor) or isinstance(x, Wrapper)):
        return False
    if x.is_nested or x.layout != torch.strided or _torch.may_transform() or torch.compiler.is_exporting():
        return False
    with _torch.DisableTorchFunctionSubclass():
        return x.requires_grad or w.requires_grad


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "float8: gradients in fp8 have no derivative of their own, so create_graph=True cannot be used. "
            "Call float8.set_gradients(model, None) first"
        )


def _as_matrices(x: Tensor, weight_ndim: int) -> Tensor:
    if weight_ndim == 3:
        return x
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _columns_of(x: Tensor, dtype: torch.dtype, weight_ndim: int) -> tuple[Tensor, Tensor]:
    return ops.quantize_columns(_as_matrices(x, weight_ndim), dtype)


def _shared_columns_of(x: Tensor, dtype: torch.dtype, weight_ndim: int) -> tuple[Tensor, Tensor]:
    """Returns what the weight's gradient needs of x. Siblings, such as attention's q, k and v, share one copy.

    The node that made x refers to the copy weakly, so it is found only while autograd keeps it for another product.
    A compiler merges the siblings' casts itself.
    """
    if x.grad_fn is None or type(x) is not Tensor or is_tracing() or _torch.may_observe_operators():
        return _columns_of(x, dtype, weight_ndim)
    notes: Any = x.grad_fn.metadata
    key = "float8 columns", x.output_nr, x.data_ptr(), _torch.version(x), dtype, weight_ndim
    columns, scale = (reference() for reference in notes[key]) if key in notes else (None, None)
    if columns is None or scale is None:
        columns, scale = _columns_of(x, dtype, weight_ndim)
        notes[key] = weakref.ref(columns), weakref.ref(scale)
    return columns, scale


class LinearWithFp8Gradients(torch.autograd.Function):
    """`x @ w.mT + bias`, for x [..., K] and w [N, K], or for x [E, M, K] and w [E, N, K]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Float8Tensor, bias: Tensor | None, weight: Quantized, product: Callable[..., Tensor]
    ) -> Tensor:
        out = product(x, w, bias)
        x_wants_it, w_wants_it = ctx.needs_input_grad[:2]
        ctx.block, ctx.weight_ndim, ctx.dtype = weight.block, weight.qdata.ndim, activation_dtype(weight.qdata.dtype)
        for_x = (weight.qdata, weight.scale) if x_wants_it else (None, None)
        # A checkpoint drops what its first run saves, so there the cast waits for the backward pass.
        ctx.casts_late = w_wants_it and not is_tracing() and _torch.is_in_checkpoint()
        if ctx.casts_late:
            ctx.save_for_backward(*for_x, x, None)
        elif w_wants_it:
            ctx.save_for_backward(*for_x, *_shared_columns_of(x, ctx.dtype, ctx.weight_ndim))
        else:
            ctx.save_for_backward(*for_x, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        x_wants_it, w_wants_it, bias_wants_it = ctx.needs_input_grad[:3]
        qdata, scale, x, x_scale = ctx.saved_tensors
        if ctx.casts_late:
            x, x_scale = _columns_of(x, ctx.dtype, ctx.weight_ndim)
        gradients = ops.linear_gradients(_as_matrices(grad, ctx.weight_ndim), qdata, scale, x, x_scale, *ctx.block)
        grad_x = gradients[0].view(*grad.shape[:-1], gradients[0].shape[-1]) if x_wants_it else None
        grad_w = gradients[-1] if w_wants_it else None
        grad_bias = grad.sum_to_size(grad.shape[-1:]) if bias_wants_it else None
        return grad_x, grad_w, grad_bias, None, None


class GroupedWithFp8Gradients(torch.autograd.Function):
    """The product of rows [M, K] with experts [E, N, K], whose rows end at the offsets."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Float8Tensor,
        offsets: Tensor,
        weight: Quantized,
        input_scale: Tensor | None,
        options: MatmulOptions,
    ) -> Tensor:
        x_wants_it, w_wants_it = ctx.needs_input_grad[:2]
        for_x = (weight.qdata, weight.scale) if x_wants_it else (None, None)
        ctx.save_for_backward(offsets, *for_x, x if w_wants_it else None)
        ctx.block, ctx.weight_dtype = weight.block, weight.qdata.dtype
        return ops.grouped_linear(x, offsets, weight.qdata, weight.scale, input_scale, *weight.block, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        offsets, qdata, scale, x = ctx.saved_tensors
        grad_x = None if qdata is None else ops.grouped_input_gradient(grad, offsets, qdata, scale, *ctx.block)
        grad_w = None if x is None else ops.grouped_weight_gradient(grad, x, offsets, ctx.weight_dtype)
        return grad_x, grad_w, None, None, None, None
