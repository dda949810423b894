"""Ops with no fp8 form read a dequantized copy."""

import functools
from typing import Any

import torch

from float8._compat._torch import tree_map_only
from float8.tensor.redispatch import lazy_views_resolved
from float8.tensor.strides import strides_of_copy
from float8.tensor.wrapper import DEFAULTS, OPERATORS, Wrapper, handles, is_tracing

aten = torch.ops.aten


def dequantized(arguments: Any, dtype: torch.dtype | None = None) -> Any:
    return tree_map_only(Wrapper, lambda tensor: tensor._dense_twin(dtype), arguments)


@handles(DEFAULTS, "read")
def _read(op: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Wrapper, _operand, (args, kwargs))
    with lazy_views_resolved():
        return op(*args, **kwargs)


def _operand(tensor: Wrapper) -> torch.Tensor:
    """Returns the dense operand. Some kernels prepare for their backward only if an operand requires a gradient."""
    dense = tensor._dense_twin()
    return dense.requires_grad_() if tensor.requires_grad and torch.is_grad_enabled() and not is_tracing() else dense


def _factory(op: Any, w: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """Handles the ops that take a tensor's shape, dtype and device, but never look at its values."""
    blank, strides = torch.empty((), dtype=w.dtype, device=w.device), strides_of_copy(w)
    return op(blank.expand(w.shape) if strides is None else blank.new_empty_strided(w.shape, strides), *args, **kwargs)


for _op in (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_full, aten.zeros_like, aten.ones_like):
    OPERATORS[_op.default] = functools.partial(_factory, _op.default)
