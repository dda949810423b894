"""Runs a cached plan without the dispatcher, for when nothing would see the operator and the host sets the pace.

A layer meets the same shapes again and again. So a weight points to the plan of its last call, and one check of the
next call's tensors then stands for describing them and looking the plan up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from float8._compat._torch import (
    DisableTorchFunctionSubclass,
    may_autocast,
    may_escape_tensor_check,
    may_observe_operators,
    tensor_check,
)
from float8.kernels import proof
from float8.kernels.kernel import Run
from float8.recipe import Block
from float8.tensor.base import Float8Tensor


class LastPlan(NamedTuple):
    """It holds no tensor, so it outlasts the weight's data, which offloading replaces on each step."""

    run: Run
    block: Block
    form: Any  # whatever else than its tensors the call depends on, and which of them it has
    is_alike: Callable[..., bool] | None


def may_skip_operator(weights: tuple[Float8Tensor, ...], tensors: tuple[Tensor, ...]) -> bool:
    """Tells whether nothing would see the operator. `tensors` are all that the kernel reads, with data and scales."""
    for tensor in tensors:
        if type(tensor) not in (Tensor, Parameter) or tensor.is_meta or tensor.is_neg():
            return False
    return not (may_observe_operators() or (torch.is_grad_enabled() and _any_requires_grad(weights + tensors)))


def remember(w: Float8Tensor, run: Run, block: Block, form: Any, tensors: tuple[Tensor, ...]) -> None:
    """Points the weight to a plan. Making the check is slow, so that waits until a plan comes up twice in a row."""
    is_repeat = w._last_plan is not None and w._last_plan.run is run
    is_alike = tensor_check(*tensors) if is_repeat and not (may_autocast() or proof.postponed) else None
    w._last_plan = LastPlan(run, block, form, is_alike)


def recall(weights: tuple[Float8Tensor, ...], form: Any, tensors: tuple[Any, ...]) -> LastPlan | None:
    """Returns the first weight's last plan, if this call is just like that one.

    The caller checks the tensors' alignment.
    """
    last = weights[0]._last_plan
    if last is None or last.is_alike is None or last.form != form or not last.is_alike(*tensors):
        return None
    if may_escape_tensor_check() or (torch.is_grad_enabled() and _any_requires_grad(weights + tensors)):
        return None
    return last


def _any_requires_grad(tensors: tuple[Tensor, ...]) -> bool:
    with DisableTorchFunctionSubclass():  # or asking a weight takes as long as a launch
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False
