"""Conversions to and from fp8. All of an operation's kernels give the same values, so the first that can runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from float8 import reference
from float8.kernels.casts import cpu, plain
from float8.kernels.casts.cuda import dequantize as cuda_dequantize
from float8.kernels.casts.cuda import merge_lora as cuda_merge_lora
from float8.kernels.casts.cuda import quantize as cuda_quantize
from float8.kernels.casts.cuda import stochastic_round as cuda_rounding
from float8.kernels.casts.problems import Dequantize, MergeLora, Quantize, StochasticRound
from float8.kernels.kernel import Kernel, torch_kernel
from float8.kernels.registry import Operation
from float8.kernels.specs import specs_of
from float8.recipe import Block
from float8.reference import stochastic


def _merge_in_chunks(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[reference.Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    return reference.merge_lora(qdata, scale, block, adapters, stochastic_rounding(seed, first_index))


def _quantize_and_dequantize(x: Tensor, block: Block, *options: Any) -> Tensor:
    return dequantize(*quantize(x, block, *options), block, x.dtype)


def _cast(name: str, definition: Callable, *faster: Kernel) -> Operation:
    return Operation(name, [*faster, torch_kernel(f"reference_{name}", definition)], f"{__name__}.contract")


QUANTIZE = _cast("quantize", reference.quantize, cuda_quantize.KERNEL, *cpu.QUANTIZE)
DEQUANTIZE = _cast("dequantize", reference.dequantize, cuda_dequantize.KERNEL, plain.DEQUANTIZE, *cpu.DEQUANTIZE)
# It gives the values that fp8 leaves of x, in x's dtype.
ROUND_TRIP = _cast("round_trip", _quantize_and_dequantize, cuda_quantize.ROUND_TRIP)
STOCHASTIC_ROUND = _cast("stochastic_round", stochastic.stochastic_round, cuda_rounding.KERNEL, *cpu.STOCHASTIC_ROUND)
MERGE_LORA = _cast("merge_lora", _merge_in_chunks, cuda_merge_lora.KERNEL)


def quantize(
    matrix: Tensor,
    block: Block,
    dtype: torch.dtype,
    amax_min: float = 0.0,
    amax_max: float = math.inf,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return QUANTIZE(Quantize(matrix, block, dtype, amax_min, amax_max, scale))


def dequantize(qdata: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """Returns the dense matrix, column-major if `qdata` is."""
    if qdata.stride(1) != 1 and qdata.stride(0) == 1:
        return dequantize(qdata.T, scale.T, (block[1], block[0]), dtype).T
    return DEQUANTIZE(Dequantize(qdata, scale, block, dtype))


def stochastic_round(x: Tensor, dtype: torch.dtype, seed: Tensor, first_index: int = 0) -> Tensor:
    return STOCHASTIC_ROUND(StochasticRound(x, dtype, seed, first_index))


def stochastic_rounding(seed: Tensor, matrix_start: int = 0) -> reference.Rounding:
    """Returns a rounding for `reference.encode`, of a matrix whose first element has this index in its tensor."""
    return lambda values, dtype, first_index: stochastic_round(values, dtype, seed, matrix_start + first_index)


def merge_lora(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[reference.Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    return MERGE_LORA(MergeLora(qdata, scale, block, tuple(adapters), seed, first_index))


def prepare_merge(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[reference.Adapter], seed: Tensor, first_index: int
) -> cuda_merge_lora.PreparedMerge | None:
    """Returns the same merge for any weight like this one, if the CUDA kernel takes it."""
    problem = specs_of(call := MergeLora(qdata, scale, block, tuple(adapters), seed, first_index))
    if MERGE_LORA.choose(problem) is not cuda_merge_lora.KERNEL:
        return None
    return cuda_merge_lora.PreparedMerge(call, cuda_merge_lora.plan_passes(problem))
