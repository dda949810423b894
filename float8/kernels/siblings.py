"""Products of one x by several weights, such as attention's q, k and v. With few rows they can share a launch.

Each gives the bytes that it gives alone.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from float8.kernels import table
from float8.kernels.cuda import compiler, decode
from float8.kernels.entry import FEW_ROWS, Multiply, aligned, describe

MOST = 4  # each count is a kernel of its own to compile, and a result that is made early takes memory for longer


def may_share(x: Tensor, activations: str) -> bool:
    """Asked while tracing. It adds no guard, since `multiply` is right for any number of rows."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    decodes = describe(x.device).capability >= compiler.OLDEST_CAPABILITY and activations in ("auto", "none")
    if not (decodes and x.dtype in (torch.bfloat16, torch.float16) and x.ndim):
        return False
    return not statically_known_true(x.numel() > FEW_ROWS * x.shape[-1])


def multiply(
    x: Tensor, qdatas: Sequence[Tensor], scales: Sequence[Tensor], biases: Sequence[Tensor | None], *recipe: Any
) -> list[Tensor]:
    x, biases = aligned(x), [None if bias is None else bias.contiguous() for bias in biases]
    operands = list(zip(qdatas, scales, biases, strict=True))
    outs: dict[int, Tensor] = {}
    for members, run in _plan(tuple(table.signature(x, *each, None) for each in operands), *recipe):
        outs.update(zip(members, run(x, *(operands[member] for member in members)), strict=True))
    return [outs[member] for member in range(len(operands))]


@functools.lru_cache(maxsize=4096)
def _plan(signatures: tuple[tuple, ...], *recipe: Any) -> list[tuple[list[int], Callable[..., list[Tensor]]]]:
    """The launches: which products each one takes, and the function that multiplies them."""
    products = [table.describe_product(signature, *recipe) for signature in signatures]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for member, product in enumerate(products):
        groups[decode.kind(product) if table.choose(product) is decode.ENTRY else member].append(member)

    def plan_group(members: list[int]) -> Callable[..., list[Tensor]]:
        if len(members) > 1:
            return decode.plan_together([products[member] for member in members])
        return functools.partial(_alone, table.plan(signatures[members[0]], *recipe))

    return [(members, plan_group(members)) for members in groups.values()]


def _alone(product: Multiply, x: Tensor, operands: tuple[Tensor, Tensor, Tensor | None]) -> list[Tensor]:
    out = product(x, *operands, None)
    return [out if out._base is None else out.data]  # an op must not return a view
