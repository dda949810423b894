"""Sends one module's calls of torch's attention to float8's. So its own code prepares them, and float8 copies none.

The module gets a subclass, as under `torch.nn.utils.parametrize`. The libraries' own switches would change the model:
transformers builds some masks by the name of the attention, and diffusers tells processors apart by their class.
Hooks run within the subclass's call, so one that intercepts attention, as a guider's does, still sees it first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from float8.attention.function import scaled_dot_product_attention

_IS_ON = "_float8_attention"  # an attribute of the module
_BASE = "float8_base"  # an attribute of its subclass


def is_on(module: nn.Module) -> bool:
    return _IS_ON in vars(module)


def turn_on(module: Any) -> None:
    module.__class__ = _subclass_of(module.__class__)
    setattr(module, _IS_ON, True)


def turn_off(module: nn.Module) -> None:
    """Gives the module its class back. Where another library has since put a subclass on top, ours stays idle."""
    vars(module).pop(_IS_ON, None)
    if base := vars(type(module)).get(_BASE):
        module.__class__ = base


class _AttendingInFp8(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return scaled_dot_product_attention(*args, **kwargs or {})
        if func is Tensor.unflatten:  # Dynamo cannot trace this method's body from within a mode.
            func = torch.unflatten
        return func(*args, **kwargs or {})


@functools.cache
def _subclass_of(base: Any) -> Any:
    class Subclass(base):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(self, Subclass):  # `torch.compile` has kept this method, but the class has gone.
                return self(*args, **kwargs)
            if not getattr(self, _IS_ON, False):
                return super().__call__(*args, **kwargs)
            with _AttendingInFp8():
                return super().__call__(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _new_of_subclass, (base,), self.__getstate__()

    # accelerate and FSDP find modules by the name of their class.
    Subclass.__name__ = Subclass.__qualname__ = base.__name__
    setattr(Subclass, _BASE, base)
    return Subclass


def _new_of_subclass(base: type) -> Any:
    return object.__new__(_subclass_of(base))
