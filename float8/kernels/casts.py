"""The ordered choice of kernel for conversions to and from fp8. All entries of a table give the same values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from float8 import reference, stochastic
from float8.kernels import cpu
from float8.kernels.cuda import dequantize as cuda_dequantize
from float8.kernels.cuda import merge_lora as cuda_merge_lora
from float8.kernels.cuda import quantize as cuda_quantize
from float8.kernels.cuda import stochastic_round as cuda_stochastic_round
from float8.kernels.entry import Entry, first_to_accept, never_refuses
from float8.recipe import Block

QUANTIZE = [cuda_quantize.ENTRY, *cpu.QUANTIZE, Entry("reference_quantize", never_refuses, reference.quantize)]
DEQUANTIZE = [
    cuda_dequantize.ENTRY,
    *cpu.DEQUANTIZE,
    Entry("reference_dequantize", never_refuses, reference.dequantize),
]
STOCHASTIC_ROUND = [
    cuda_stochastic_round.ENTRY,
    *cpu.STOCHASTIC_ROUND,
    Entry("reference_stochastic_round", never_refuses, stochastic.stochastic_round),
]


def quantize(
    matrix: Tensor,
    block: Block,
    dtype: torch.dtype,
    amax_min: float = 0.0,
    amax_max: float = math.inf,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return first_to_accept(QUANTIZE, matrix, block, dtype, scale).run(matrix, block, dtype, amax_min, amax_max, scale)


def dequantize(qdata: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """The dense matrix, column-major if `qdata` is."""
    if qdata.stride(1) != 1 and qdata.stride(0) == 1:
        return dequantize(qdata.T, scale.T, (block[1], block[0]), dtype).T
    return first_to_accept(DEQUANTIZE, qdata, dtype).run(qdata, scale, block, dtype)


def stochastic_round(x: Tensor, dtype: torch.dtype, seed: Tensor, first_index: int = 0) -> Tensor:
    return first_to_accept(STOCHASTIC_ROUND, x).run(x, dtype, seed, first_index)


def stochastic_rounding(seed: Tensor, matrix_start: int = 0) -> reference.Rounding:
    """For `reference.encode` of a matrix whose first element has this index in its tensor."""
    return lambda values, dtype, first_index: stochastic_round(values, dtype, seed, matrix_start + first_index)


def _merge_in_chunks(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[reference.Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    return reference.merge_lora(qdata, scale, block, adapters, stochastic_rounding(seed, first_index))


MERGE_LORA = [cuda_merge_lora.ENTRY, Entry("reference_merge_lora", never_refuses, _merge_in_chunks)]


def merge_lora(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[reference.Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    return first_to_accept(MERGE_LORA, qdata, adapters).run(qdata, scale, block, adapters, seed, first_index)
