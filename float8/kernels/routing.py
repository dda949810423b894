"""The kernels for the steps of `float8.routing`. Their tensors are contiguous, and start on 16-byte boundaries."""

from typing import Any

import torch
from torch import Tensor

from float8 import routing
from float8.kernels import casts, proof
from float8.kernels.cuda import quantize as cuda_quantize
from float8.kernels.cuda import routing as cuda
from float8.kernels.kernel import Kernel, never_refuses
from float8.recipe import Block


def _activate_then_quantize(
    x: Tensor, activation: routing.Activation, block: Block, dtype: torch.dtype, cap: float
) -> tuple[Tensor, Tensor]:
    return casts.quantize(run("activate", x, activation), block, dtype, 0.0, cap)


BY_JOB = {
    job: [kernel, Kernel(f"reference_{job}", never_refuses, reference)]
    for job, kernel, reference in (
        ("sort_by_expert", cuda.SORT_BY_EXPERT, routing.sort_by_expert),
        ("scatter_rows", cuda.SCATTER_ROWS, routing.scatter_rows),
        ("activate", cuda.ACTIVATE, routing.activate),
        ("activate_quantize", cuda_quantize.ACTIVATING, _activate_then_quantize),
        ("weighted_sum", cuda.WEIGHTED_SUM, routing.weighted_sum),
    )
}


def choose(job: str, *arguments: Any) -> Kernel:
    return proof.first_able(BY_JOB[job], arguments, arguments)


def run(job: str, *arguments: Any) -> Any:
    return choose(job, *arguments).run(*arguments)
