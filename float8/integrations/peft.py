"""PEFT trains the layers in `modules_to_save` in full, on copies. Those must be dense.

PEFT has no hook for this, and none of its functions is replaced. But having made a copy, it freezes the original,
and that call reaches the fp8 weight.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from float8.model.conversion import dequantize_
from float8.model.selection import is_a
from float8.tensor.wrapper import FUNCTIONS, handles

# What lies between PEFT's wrapper and the handler: nn.Module.requires_grad_, and the way through __torch_function__.
_FRAMES_SEARCHED = 5


@handles(FUNCTIONS, Tensor.requires_grad_)
def _make_copies_dense(*args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and "peft" in sys.modules:
        frame: Any = sys._getframe()
        for _ in range(_FRAMES_SEARCHED):
            if (frame := frame.f_back) is None:
                break
            is_peft = frame.f_globals.get("__name__", "").startswith("peft.")
            if is_peft and is_a(wrapper := frame.f_locals.get("self"), "ModulesToSaveWrapper"):
                dequantize_(wrapper.modules_to_save)
                break
    return NotImplemented  # the call itself goes its usual way
