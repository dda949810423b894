"""Tells a copy that a program asks for, which stays fp8, from the scratch memory of one of torch's formulas.

Those formulas clone an input and then write their result to it, and fp8 would round all that they write.
"""

from contextvars import ContextVar
from typing import Any

from float8._compat import _torch

# The torch function that is running on a Float8Tensor.
RUNNING_FUNCTION: ContextVar[Any] = ContextVar("running_function", default=None)

# These hand their copy to the caller. A name stands for the function, the method and the aten op.
_COPYING_FUNCTIONS = {
    *("clone", "contiguous", "empty_like", "as_tensor", "asarray", "pad"),
    *("to", "_to_copy", "cpu", "cuda", "type", "type_as", "half", "bfloat16", "float", "double"),
    *("reshape", "reshape_as", "flatten", "__getitem__", "index", "index_select", "repeat_interleave"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "row_stack", "column_stack"),
}


def is_scratch() -> bool:
    """Tells whether a copy that is made now serves one of torch's formulas, forward or backward."""
    if (function := RUNNING_FUNCTION.get()) is None:
        return _torch.current_autograd_node() is not None
    return getattr(function, "__name__", "").partition(".")[0] not in _COPYING_FUNCTIONS
