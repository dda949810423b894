"""Defines an operator in the `float8` namespace, with its fake and its autograd."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from float8.autograd import autograd_kernel

_library = torch.library.Library("float8", "DEF")


def define(
    schema: str,
    implementation: Callable | None = None,
    with_gradient: Callable | None = None,
    tags: Sequence[torch.Tag] = (),
) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.float8, name).default
    _library.impl(name, autograd_kernel(op, implementation, with_gradient), "Autograd", with_keyset=True)
    return op


def operator(
    schema: str, fake: Callable, with_gradient: Callable | None = None, tags: Sequence[torch.Tag] = ()
) -> Callable[[Callable], Any]:
    def register(implementation: Callable) -> Any:
        op = define(schema, implementation, with_gradient, tags)
        _library.impl(op, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(op, fake, lib=_library)
        return op

    return register


def per_matrix(function: Callable[..., Sequence[Tensor]], fake: Callable[[], Sequence[Tensor]], *stacks: Any) -> Any:
    """Maps `function(position, *matrices)` over the leading dimensions of stacked experts."""
    if stacks[0].ndim == 2:
        return tuple(result.contiguous() for result in function(0, *stacks))
    results = fake()
    for position, index in enumerate(itertools.product(*map(range, stacks[0].shape[:-2]))):
        matrices = (None if stack is None else stack[index] for stack in stacks)
        for result, matrix in zip(results, function(position, *matrices), strict=True):
            result[index] = matrix
    return results
