"""What autograd does with the package's operators: a derivative is right, or it raises.

By itself, torch drops the tangent of a custom operator, and only warns of a gradient that has no formula.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from float8._compat import _torch
from float8._compat._torch import DispatchKey

_PLAIN_BACKENDS = DispatchKey.CPU, DispatchKey.CUDA


def is_in_gradient_formula() -> bool:
    """Tells whether the running product is part of a gradient, rather than of a forward pass that may be recomputed."""
    node = _torch.current_autograd_node()
    if node is None:
        return False
    if not torch.is_grad_enabled():
        return True
    # Gradients are enabled under `create_graph`, and also while either kind of checkpoint recomputes.
    return not (isinstance(node, BackwardCFunction) or _torch.is_in_checkpoint())


def refuse_tangents(what: object) -> None:
    raise NotImplementedError(
        f"float8: {what} has no forward-mode derivative. F.linear has one, and so have transformers' experts after "
        "model.set_experts_implementation('eager')"
    )


class _WithoutGradient(torch.autograd.Function):
    """Raises only in the backward pass, since many programs leave gradients enabled and never ask for one."""

    @staticmethod
    def forward(ctx: Any, op: Any, arguments: tuple, *tensors: Tensor) -> Any:
        ctx.op, result = op, op(*arguments)
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError(f"float8: {ctx.op} has no gradient")


def _tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, list):
            tensors += _tensors_in(argument)
    return tensors


def autograd_kernel(op: Any, implementation: Callable | None, with_gradient: Callable | None = None) -> Callable:
    """Returns the operator's kernel for the dispatch key Autograd.

    `with_gradient` runs the operator and records a formula.
    """

    def kernel(keys: Any, *arguments: Any) -> Any:
        if _torch.is_forward_mode_on():
            for tensor in _tensors_in(arguments):
                if forward_ad.unpack_dual(tensor).tangent is not None:
                    refuse_tangents(op)
        if torch.is_grad_enabled():
            tensors = _tensors_in(arguments)
            if any(tensor.requires_grad for tensor in tensors):
                return with_gradient(*arguments) if with_gradient else _WithoutGradient.apply(op, arguments, *tensors)
        keys = keys.remove(keys.highestPriorityTypeId())
        with _torch.BelowADInplaceOrView():
            # A second trip through the dispatcher would take as long as a launch.
            if implementation and keys.highestPriorityTypeId() in _PLAIN_BACKENDS:
                return implementation(*arguments)
            return op.redispatch(keys, *arguments)

    return kernel
