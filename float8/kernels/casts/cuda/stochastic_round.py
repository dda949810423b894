"""stochastic_round.cu."""

import torch
from torch import Tensor

from float8.kernels.kernel import Kernel
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import prepared_launch
from float8.kernels.runtime.device import describe
from float8.recipe import count_blocks

_THREADS, _VECTORS = 256, 4


def refusal(x: Tensor) -> str | None:
    return compiler.refusal(describe(x.device), x.dtype) or (None if x.numel() else "needs at least one element")


def variant(dense: torch.dtype, fp8: torch.dtype, aligned: bool) -> compiler.Variant:
    return compiler.variant("stochastic_round", DENSE=dense, FP8=fp8, ALIGNED=aligned)


def stochastic_round(x: Tensor, dtype: torch.dtype, seed: Tensor, first_index: int = 0) -> Tensor:
    x = x.contiguous()
    count = x.numel()
    aligned = x.data_ptr() % 16 == 0 and (count | first_index) % 8 == 0
    blocks = count_blocks(count, 8 * _VECTORS * _THREADS)
    launch = prepared_launch(variant(x.dtype, dtype, aligned), describe(x.device), blocks, _THREADS)
    qdata = x.new_empty(x.shape, dtype=dtype)
    addresses = {"x": x.data_ptr(), "codes": qdata.data_ptr(), "seed": seed.data_ptr()}
    launch(compiler.struct_of("stochastic_round.cu").pack(**addresses, count=count, first_index=first_index))
    return qdata


KERNEL = Kernel("cuda_stochastic_round", refusal, stochastic_round)
