"""Launches stochastic_round.cu."""

from torch import Tensor

from float8.kernels.casts.problems import StochasticRound
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.recipe import count_blocks

_THREADS, _VECTORS = 256, 4


def refusal(p: StochasticRound) -> str | None:
    return compiler.refusal(p.x.device, p.x.dtype) or (None if p.x.numel() else "needs at least one element")


def plan(p: StochasticRound) -> Run:
    count, device = p.x.numel(), p.x.device
    is_aligned = p.x.is_aligned and (count | p.first_index) % 8 == 0
    variant = compiler.variant("stochastic_round", DENSE=p.x.dtype, FP8=p.dtype, ALIGNED=is_aligned)
    launch = Launch(variant, device, count_blocks(count, 8 * _VECTORS * _THREADS), _THREADS)
    pack = compiler.struct_of("stochastic_round.cu").packer(count=count, first_index=p.first_index)
    allocate = allocator(device, p.x.shape, p.dtype)

    def run(call: StochasticRound) -> Tensor:
        x, qdata = call.x.contiguous(), allocate()
        launch(pack(x=x.data_ptr(), codes=qdata.data_ptr(), seed=call.seed.data_ptr()))
        return qdata

    return run


KERNEL = Kernel("cuda_stochastic_round", refusal, plan)
