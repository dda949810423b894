"""Conversions to and from fp8. All of a job's kernels give the same values, and the first that can do it runs."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from float8 import reference, stochastic
from float8.kernels import cpu as cpu_kernels
from float8.kernels import proof
from float8.kernels.casts import plain
from float8.kernels.casts.cuda import dequantize as cuda_dequantize
from float8.kernels.casts.cuda import merge_lora as cuda_merge_lora
from float8.kernels.casts.cuda import quantize as cuda_quantize
from float8.kernels.casts.cuda import stochastic_round as cuda_rounding
from float8.kernels.kernel import Kernel, never_refuses
from float8.recipe import Block


def _merge_in_chunks(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[reference.Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    return reference.merge_lora(qdata, scale, block, adapters, stochastic_rounding(seed, first_index))


def _ending_in_reference(job: str, run: Callable, *faster: Kernel) -> list[Kernel]:
    return [*faster, *cpu_kernels.CASTS.get(job, ()), Kernel(f"reference_{job}", never_refuses, run)]


BY_JOB = {
    "quantize": _ending_in_reference("quantize", reference.quantize, cuda_quantize.KERNEL),
    "dequantize": _ending_in_reference("dequantize", reference.dequantize, cuda_dequantize.KERNEL, plain.DEQUANTIZE),
    "stochastic_round": _ending_in_reference("stochastic_round", stochastic.stochastic_round, cuda_rounding.KERNEL),
    "merge_lora": _ending_in_reference("merge_lora", _merge_in_chunks, cuda_merge_lora.KERNEL),
}


def quantize(
    matrix: Tensor,
    block: Block,
    dtype: torch.dtype,
    amax_min: float = 0.0,
    amax_max: float = math.inf,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    arguments = matrix, block, dtype, amax_min, amax_max, scale
    return proof.run_first_able(BY_JOB["quantize"], (matrix, block, dtype, scale), arguments)


def dequantize(qdata: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """The dense matrix, column-major if `qdata` is."""
    if qdata.stride(1) != 1 and qdata.stride(0) == 1:
        return dequantize(qdata.T, scale.T, (block[1], block[0]), dtype).T
    return proof.run_first_able(BY_JOB["dequantize"], (qdata, dtype), (qdata, scale, block, dtype))


def stochastic_round(x: Tensor, dtype: torch.dtype, seed: Tensor, first_index: int = 0) -> Tensor:
    return proof.run_first_able(BY_JOB["stochastic_round"], (x,), (x, dtype, seed, first_index))


def stochastic_rounding(seed: Tensor, matrix_start: int = 0) -> reference.Rounding:
    """For `reference.encode` of a matrix whose first element has this index in its tensor."""
    return lambda values, dtype, first_index: stochastic_round(values, dtype, seed, matrix_start + first_index)


def merge_lora(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[reference.Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    arguments = qdata, scale, block, adapters, seed, first_index
    return proof.run_first_able(BY_JOB["merge_lora"], (qdata, adapters), arguments)
