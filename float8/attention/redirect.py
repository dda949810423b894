"""Sends one module's calls of torch's attention to float8's. So its own code prepares them, and float8 copies none."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from float8.attention.function import scaled_dot_product_attention

IS_ON = "_float8_attention"  # an attribute of each attention module that `set_attention` has chosen
TORCH_ATTENTION = "scaled_dot_product_attention"


class AttendingInFp8(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return scaled_dot_product_attention(*args, **kwargs or {})
        if func is Tensor.unflatten:  # Dynamo cannot trace this method's body from within a mode.
            func = torch.unflatten
        return func(*args, **kwargs or {})


def names_in(function: Callable) -> tuple[str, ...]:
    """Returns the globals and attributes that a function's code uses. They only show which modules to change."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()
