"""Attention in eight bits for a module that attends in its own forward, as those of transformers do.

The module gets a subclass, as under `torch.nn.utils.parametrize`. A new name in transformers' registry would be wrong:
some models build their masks by that name, and DeepSeek-V3.2 would attend to the wrong keys.
"""

import functools
from typing import Any

from torch import nn

from float8._compat import _transformers
from float8.attention.redirect import IS_ON, TORCH_ATTENTION, AttendingInFp8, names_in

_BASE = "float8_base"


def can_change(module: nn.Module) -> bool:
    """Tells whether the module calls torch's attention, by itself or through transformers' registry."""
    setting = getattr(vars(module).get("config"), _transformers.ATTENTION_SETTING, None)
    names = names_in(type(module).forward)
    if "ALL_ATTENTION_FUNCTIONS" in names:
        return setting == "sdpa"
    return TORCH_ATTENTION in names and setting in (None, "sdpa")


def turn_on(module: Any) -> None:
    module.__class__ = _subclass_of(module.__class__)
    setattr(module, IS_ON, True)


def turn_off(module: nn.Module) -> None:
    """Where another library has since put its own subclass on top, ours stays and does nothing."""
    vars(module).pop(IS_ON, None)
    if base := vars(type(module)).get(_BASE):
        module.__class__ = base


def _new(base: type) -> Any:
    return object.__new__(_subclass_of(base))


@functools.cache
def _subclass_of(base: Any) -> Any:
    class Subclass(base):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if not getattr(self, IS_ON, False):
                return super().__call__(*args, **kwargs)
            with AttendingInFp8():
                return super().__call__(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _new, (base,), self.__getstate__()

    # accelerate and FSDP find modules by the name of their class.
    Subclass.__name__ = Subclass.__qualname__ = base.__name__
    setattr(Subclass, _BASE, base)
    return Subclass
