"""Stops a `save_pretrained` of diffusers that would fail only after it has deleted the folder's old shards.

diffusers asks a model's quantizer first, but a model that was quantized only in part has none, and no hook is called.
So this is the one place where float8 looks at who is calling. It changes no value: it only raises earlier.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from float8._compat._diffusers import SAVE_PRETRAINED
from float8.model.set_loras_state import refuse_set_loras
from float8.tensor import Float8Tensor
from float8.tensor.wrapper import FUNCTIONS, handles

# What lies between `save_pretrained` and the handler: `state_dict`, and the way through `__torch_function__`.
_RELAYING_MODULES = ("float8.", "torch.")


@handles(FUNCTIONS, Tensor.detach)
def _stop_unprepared_save(w: Float8Tensor) -> Any:
    if torch.compiler.is_compiling() or "diffusers" not in sys.modules:
        return NotImplemented
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_RELAYING_MODULES):
        frame = frame.f_back
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) != SAVE_PRETRAINED:
        return NotImplemented
    model, is_safetensors = frame.f_locals["self"], frame.f_locals.get("safe_serialization")
    if w is next((each for each in model.parameters() if isinstance(each, Float8Tensor)), None):  # once is enough
        refuse_set_loras(model, "save_pretrained")
    if is_safetensors and getattr(model, "hf_quantizer", None) is None:
        raise RuntimeError(
            "save_pretrained can write fp8 weights only if float8 loaded or quantized the whole model. "
            "No weights were written or deleted. Use float8.save"
        )
    return NotImplemented
