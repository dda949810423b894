"""Finds the modules that call torch's attention."""

import inspect
from collections.abc import Callable

from torch import nn

from float8._compat import _diffusers, _torch, _transformers

_TORCH_ATTENTION = "scaled_dot_product_attention"


def calls_torch_attention(module: nn.Module) -> bool:
    """Tells whether the module does, by itself, through transformers' registry or through a processor of diffusers."""
    # Not `getattr`, which a wrapper would answer with the processor of the module within it.
    processor = vars(module).get("processor", _torch.own_children(module).get("processor"))
    if callable(processor):
        names = _names_in(type(processor).__call__)
        if hasattr(processor, _diffusers.ATTENTION_BACKEND) or "dispatch_attention_fn" in names:
            return _diffusers.runs_on_torch_attention(processor)
        if _TORCH_ATTENTION in names:
            return True
    setting = getattr(vars(module).get("config"), _transformers.ATTENTION_SETTING, None)
    names = _names_in(type(module).forward)
    if "ALL_ATTENTION_FUNCTIONS" in names:
        return setting == "sdpa"
    return _TORCH_ATTENTION in names and setting in (None, "sdpa")


def _names_in(function: Callable) -> tuple[str, ...]:
    """Returns the globals and attributes that a function's code uses."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()
