"""Attention in eight bits for diffusers, whose list of backends is closed. So a module's processor gets a stand-in."""

import functools
from typing import Any

from torch import nn

from float8._compat import _diffusers
from float8.attention.redirect import IS_ON, TORCH_ATTENTION, AttendingInFp8, names_in


def can_change(module: nn.Module) -> bool:
    """Tells whether the module has a processor that calls torch's attention."""
    if not hasattr(module, "set_processor") or not callable(processor := getattr(module, "processor", None)):
        return False
    if hasattr(processor, _diffusers.ATTENTION_BACKEND):
        return _diffusers.runs_on_torch_attention(processor)
    return TORCH_ATTENTION in names_in(type(processor).__call__)


def turn_on(module: Any) -> None:
    module.set_processor(_stand_in_for(module.processor))
    setattr(module, IS_ON, True)


def turn_off(module: Any) -> None:
    vars(module).pop(IS_ON, None)
    if getattr(type(getattr(module, "processor", None)), "__reduce_ex__", None) is _reduce:
        module.set_processor(module.processor.float8_original)


def _stand_in_for(processor: Any) -> Any:
    """Returns an object of a subclass that shares the processor's attributes, and leaves the processor unchanged."""
    stand_in: Any = object.__new__(_subclass_of(processor.__class__))
    object.__setattr__(stand_in, "__dict__", vars(processor))
    object.__setattr__(stand_in, "float8_original", processor)
    return stand_in


def _reduce(stand_in: Any, protocol: int) -> tuple[Any, ...]:
    return _stand_in_for, (stand_in.float8_original,)


@functools.cache
def _subclass_of(base: type) -> type:
    @functools.wraps(base.__call__)  # diffusers passes only the options that it finds in the signature.
    def call(self: Any, attn: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A stand-in may have been handed to another model, or have been put aside and back since it was turned off.
        if not getattr(attn, IS_ON, False):
            return base.__call__(self, attn, *args, **kwargs)
        with AttendingInFp8():
            return base.__call__(self, attn, *args, **kwargs)

    members = {"__call__": call, "__reduce_ex__": _reduce, "__slots__": ("float8_original",)}
    return type(f"Float8{base.__name__}", (base,), members)
