"""Ops with no fp8 form read a dequantized copy."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from float8.tensor.wrapper import DEFAULTS, OPERATORS, Wrapper, handles

aten = torch.ops.aten


def dequantized(arguments: Any, dtype: torch.dtype | None = None) -> Any:
    return tree_map_only(Wrapper, lambda tensor: tensor.dequantize(dtype), arguments)


@handles(DEFAULTS, "read")
def _read(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*dequantized(args), **dequantized(kwargs))


def _factory(op: Any, w: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """These take a tensor's shape, dtype and device, but never look at its values."""
    return op(torch.empty((), dtype=w.dtype, device=w.device).expand(w.shape), *args, **kwargs)


for _op in (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_full, aten.zeros_like, aten.ones_like):
    OPERATORS[_op.default] = functools.partial(_factory, _op.default)
