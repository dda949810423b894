"""Who asks for an op. Some mean different things to different callers, and torch passes no word of which.

A copy: a program that clones a weight wants fp8. torch's own formulas clone an input to get scratch memory, and fp8
would round all that they write there.

A shard: FSDP2 and DTensor make one with `chunk`, `new_zeros` and `pad`, and need fp8 with blocks that end where it
does. Any other caller expects views and dense zeros.

A cast to fp8: of a tensor it gives a plain fp8 tensor. Of a module it is meant to save memory, as is done already.

A copy of values near the weight's own: torch replaces the weight. Any other caller has added a small update to it.
"""

import sys
from contextvars import ContextVar
from typing import Any

from float8 import _torch

# The torch function that is running on a Float8Tensor.
RUNNING_FUNCTION: ContextVar[Any] = ContextVar("running_function", default=None)

# These hand their copy to the caller. A name stands for the function, the method and the aten op.
_COPYING_FUNCTIONS = {
    *("clone", "contiguous", "empty_like", "as_tensor", "asarray"),
    *("to", "_to_copy", "cpu", "cuda", "type", "type_as", "half", "bfloat16", "float", "double"),
    *("reshape", "reshape_as", "flatten", "__getitem__", "index", "index_select", "repeat_interleave"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "row_stack", "column_stack"),
}

_SHARDING_MODULES = (
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed.tensor.placement_types",
    "torch.distributed.tensor._collective_utils",
)
# What only passes a call on, between its caller and a handler.
_RELAYING_MODULES = (
    *("float8.tensor.", "torch.overrides", "torch.nn.functional"),
    *("torch._ops", "torch._compile", "torch._dynamo.eval_frame", "torch.utils._stats"),
)
_RELAYING_FUNCTIONS = ("__torch_function__", "__torch_dispatch__")


def is_scratch() -> bool:
    """Whether a copy that is made now serves one of torch's formulas, forward or backward."""
    if (function := RUNNING_FUNCTION.get()) is None:
        return _torch.current_autograd_node() is not None
    return getattr(function, "__name__", "").partition(".")[0] not in _COPYING_FUNCTIONS


def is_sharding() -> bool:
    """Whether torch's sharding code itself made this call. Code that it runs, such as a forward, does not count."""
    return module_of(caller()).startswith(_SHARDING_MODULES)


def is_module_cast() -> bool:
    """Whether `nn.Module.to` made this call."""
    return module_of(caller()) == "torch.nn.modules.module"


def is_torch_itself() -> bool:
    """Whether torch's own code made this call, as it does in `load_state_dict` and to keep replicas alike."""
    return module_of(caller()).startswith("torch.")


def caller() -> Any:
    """The frame that called the op whose handler asks."""
    frame: Any = sys._getframe(2)
    while frame and (module_of(frame).startswith(_RELAYING_MODULES) or frame.f_code.co_name in _RELAYING_FUNCTIONS):
        frame = frame.f_back
    return frame


def module_of(frame: Any) -> str:
    return frame.f_globals.get("__name__", "") if frame else ""
