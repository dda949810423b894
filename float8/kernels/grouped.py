"""The product of groups of rows with stacked experts, as one product for each expert that has rows."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8.kernels.kernel import MatmulKernel, aligned, never_refuses
from float8.kernels.problem import Matmul, Multiply, Operands, Options
from float8.quantized import Quantized


def _can_read_offsets(offsets: Tensor) -> bool:
    return not (offsets.is_cuda and torch.cuda.is_current_stream_capturing())


def one_by_one(multiply: Callable[[Operands, Options], list[Tensor]]) -> MatmulKernel:
    """`multiply` does each expert's product, with whichever kernel suits it."""

    def plan(p: Matmul) -> Multiply:
        options = Options(p.activations, p.fast_accumulation, p.activation_cap)

        def by_expert(rows: Tensor, operands: Operands, expert: Any) -> Tensor:
            """`expert` is a number, or a tensor [1] that holds one."""
            (qdata, scale, block), input_scale = operands.weights[0], operands.input_scale
            codes, scale = qdata.view(torch.uint8)[expert].view(p.n, p.k), scale[expert].view(scale.shape[1:])
            input_scale = None if input_scale is None else input_scale[expert].view(1, 1)
            weight = Quantized(codes.view(qdata.dtype), scale, block)
            return multiply(Operands(aligned(rows), (weight,), input_scale=input_scale), options)[0]

        return lambda operands: [_loop(p, operands, by_expert)]

    return MatmulKernel("reference_grouped", never_refuses, plan, takes_groups=True)


def _loop(p: Matmul, operands: Operands, by_expert: Callable[[Tensor, Operands, Any], Tensor]) -> Tensor:
    x, offsets = operands.x, operands.offsets
    assert offsets is not None
    out, experts = x.new_zeros(p.out_shape), len(offsets)
    if _can_read_offsets(offsets):
        for expert, (start, stop) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            if start < stop:
                out[start:stop] = by_expert(x[start:stop], operands, expert)
        return out

    # A CUDA graph must do the same work whatever the routing: a product for each row, or else for each expert.
    owners = torch.searchsorted(offsets, torch.arange(p.m, device=x.device), right=True)
    if p.m < experts:
        for row, expert_index in enumerate(owners.clamp(max=experts - 1)[:, None]):
            out[row] = by_expert(x[row], operands, expert_index)
        return out.masked_fill_(owners[:, None] == experts, 0)
    for expert in range(experts):
        torch.where(owners[:, None] == expert, by_expert(x, operands, expert), out, out=out)
    return out
