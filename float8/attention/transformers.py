"""Attention in eight bits for transformers, as a function in its registry.

A model's layers share its config, and so may other models. So each chosen layer gets a view of that config which names
this function, while the model goes on making its masks for "sdpa".
"""

import inspect
from typing import Any

from torch import nn

from float8._compat import _transformers
from float8.attention.function import AttendingInFp8

_IMPLEMENTATION = "float8_sdpa"


class ConfigView:
    """A config with one change: where that names torch's attention, this names float8's."""

    def __init__(self, shared: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_IMPLEMENTATION, _attention)
        vars(self)["shared"] = shared

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Copying and pickling must not take the config's own ways for the view's.
            raise AttributeError(name)
        value = getattr(self.shared, name)
        return _IMPLEMENTATION if name == _transformers.ATTENTION_SETTING and value == "sdpa" else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.shared, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigView, (self.shared,)


def shared_config(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config.shared if isinstance(config, ConfigView) else config


def can_change(module: nn.Module) -> bool:
    """Tells whether the module takes "sdpa" from the registry, and does nothing else that depends on that name."""
    if getattr(shared_config(module), _transformers.ATTENTION_SETTING, None) != "sdpa":
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return False
    return not any("sdpa" in (each if isinstance(each, tuple | frozenset) else [each]) for each in code.co_consts)


def turn_on(module: Any) -> None:
    module.config = ConfigView(module.config)


def turn_off(module: Any) -> None:
    if isinstance(vars(module).get("config"), ConfigView):
        module.config = module.config.shared


def _attention(*args: Any, **kwargs: Any) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    with AttendingInFp8():
        return sdpa_attention_forward(*args, **kwargs)
