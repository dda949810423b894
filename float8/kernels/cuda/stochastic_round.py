"""Launches stochastic_round.cu."""

import struct

import torch
from torch import Tensor

from float8.kernels.cuda import compiler
from float8.kernels.cuda.runtime import prepared_launch
from float8.kernels.entry import Entry, describe
from float8.recipe import count_blocks

_THREADS, _VECTORS = 256, 4
_ARGUMENTS = struct.Struct("3P 2q")


def refusal(x: Tensor) -> str | None:
    return compiler.refusal(describe(x.device), x.dtype) or (None if x.numel() else "needs at least one element")


def variant(dense: torch.dtype, fp8: torch.dtype, aligned: bool) -> compiler.Variant:
    return compiler.variant("stochastic_round", DENSE=dense, FP8=fp8, ALIGNED=aligned)


def stochastic_round(x: Tensor, dtype: torch.dtype, seed: Tensor, first_index: int = 0) -> Tensor:
    x = x.contiguous()
    count = x.numel()
    aligned = x.data_ptr() % 16 == 0 and (count | first_index) % 8 == 0
    blocks = count_blocks(count, 8 * _VECTORS * _THREADS)
    launch = prepared_launch(variant(x.dtype, dtype, aligned), describe(x.device), _ARGUMENTS, blocks, _THREADS)
    qdata = x.new_empty(x.shape, dtype=dtype)
    launch(x.data_ptr(), qdata.data_ptr(), seed.data_ptr(), count, first_index)
    return qdata


ENTRY = Entry("cuda_stochastic_round", refusal, stochastic_round)
