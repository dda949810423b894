"""The product of rows with stacked experts, as one product for each expert that has rows."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8.kernels.gemm.kernel import MatmulKernel
from float8.kernels.gemm.problem import Matmul, MatmulOptions, Multiply, Operands
from float8.kernels.kernel import aligned, never_refuses
from float8.kernels.runtime.device import is_capturing
from float8.recipe import Quantized

# Takes rows and their expert: a number, or a tensor [1] that holds one.
ByExpert = Callable[[Tensor, Any], Tensor]


def one_by_one(multiply: Multiply) -> MatmulKernel:
    """Returns a kernel that has `multiply` do each expert's product, with whichever kernel suits it."""

    def by_expert(operands: Operands, options: MatmulOptions, rows: Tensor, expert: Any) -> Tensor:
        def own(stack: Any) -> Any:
            return None if stack is None else stack[expert].view(stack.shape[1:])

        (qdata, scale, block), (bias,) = operands.weights[0], operands.biases
        weight = Quantized(own(qdata.view(torch.uint8)).view(qdata.dtype), own(scale), block)
        return multiply(Operands(aligned(rows), (weight,), (own(bias),), own(operands.input_scale), options=options))[0]

    def plan(p: Matmul) -> Multiply:
        options = MatmulOptions(p.activations, p.fast_accumulation, p.activation_cap)
        loop = _by_ids if p.grouping == "ids" else _by_offsets
        return lambda operands: [loop(p, operands, functools.partial(by_expert, operands, options))]

    return MatmulKernel("reference_grouped", never_refuses, plan, groupings=("offsets", "ids"))


def _by_offsets(p: Matmul, operands: Any, by_expert: ByExpert) -> Tensor:
    x, offsets = operands.x, operands.offsets
    if is_capturing(x.device):
        owners = torch.searchsorted(offsets, torch.arange(p.m, device=x.device), right=True)
        return _whatever_the_routing(p, x, owners, by_expert)
    out = x.new_zeros(p.out_shape)
    for expert, (start, stop) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if start < stop:
            out[start:stop] = by_expert(x[start:stop], expert)
    return out


def _by_ids(p: Matmul, operands: Any, by_expert: ByExpert) -> Tensor:
    x, ids = operands.x, operands.ids
    if is_capturing(x.device):
        return _whatever_the_routing(p, x.repeat_interleave(ids.shape[1], 0), ids.flatten(), by_expert)
    out = x.new_zeros(p.out_shape)
    for row, experts in enumerate(ids.tolist()):
        for choice, expert in enumerate(experts):
            if 0 <= expert < p.groups:
                out[row, choice] = by_expert(x[row], expert)
    return out


def _whatever_the_routing(p: Matmul, x: Tensor, owners: Tensor, by_expert: ByExpert) -> Tensor:
    """Does the same work for any routing, as a CUDA graph must: a product for each row, or else for each expert."""
    result = x.new_zeros(p.out_shape)
    out, existing = result.view(p.m, p.n), owners.clamp(0, p.groups - 1)
    if p.m < p.groups:
        for row, expert_index in enumerate(existing[:, None]):
            out[row] = by_expert(x[row], expert_index)
        out.masked_fill_((owners != existing)[:, None], 0)
    else:
        for expert in range(p.groups):
            torch.where(owners[:, None] == expert, by_expert(x, expert), out, out=out)
    return result
