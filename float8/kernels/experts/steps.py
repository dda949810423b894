"""The kernels for the steps of `float8.routing`. Their tensors are contiguous, and start on 16-byte boundaries."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8 import reference, routing
from float8.kernels import casts, proof
from float8.kernels.casts.cuda import quantize as cuda_quantize
from float8.kernels.experts.cuda import sm90_feed_forward
from float8.kernels.experts.cuda import steps as cuda
from float8.kernels.kernel import Kernel, never_refuses
from float8.recipe import Block


def _activate_then_quantize(
    x: Tensor, activation: routing.Activation, block: Block, dtype: torch.dtype, cap: float
) -> tuple[Tensor, Tensor]:
    return casts.quantize(run("activate", x, activation), block, dtype, 0.0, cap)


def _expert_by_expert(
    x: Tensor, ids: Tensor, up: Any, down: Any, block: Block, activation: routing.Activation, tiling: Any
) -> Tensor:
    """A row for each choice. Each stack is its data, scales and biases."""

    def multiply(rows: Tensor, expert: int, qdata: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        own_bias = None if bias is None else bias[expert]
        return reference.linear(rows, qdata[expert], scale[expert], block, own_bias).to(x.dtype)

    out = x.new_zeros(*ids.shape, down[0].shape[1])
    for expert in range(len(down[0])):
        is_own = (ids == expert)[..., None]
        own = multiply(routing.activate(multiply(x, expert, *up), activation), expert, *down)
        torch.where(is_own, own[:, None], out, out=out)
    return out.flatten(0, 1)


BY_JOB = {
    job: [kernel, Kernel(f"reference_{job}", never_refuses, plain)]
    for job, kernel, plain in (
        ("sort_by_expert", cuda.SORT_BY_EXPERT, routing.sort_by_expert),
        ("scatter_rows", cuda.SCATTER_ROWS, routing.scatter_rows),
        ("activate", cuda.ACTIVATE, routing.activate),
        ("activate_quantize", cuda_quantize.ACTIVATING, _activate_then_quantize),
        ("weighted_sum", cuda.WEIGHTED_SUM, routing.weighted_sum),
        ("feed_forward", sm90_feed_forward.KERNEL, _expert_by_expert),
    )
}


def choose(job: str, *arguments: Any) -> Kernel:
    return proof.first_able(BY_JOB[job], arguments, arguments)


def run(job: str, *arguments: Any) -> Any:
    return choose(job, *arguments).run(*arguments)


class Step:
    """A job whose arguments are always laid out alike. Choosing its kernel takes the host longer than launching it."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._kernel: Kernel | None = None
        self.run: Callable[..., Any] = lambda *arguments: self.choose(*arguments).run(*arguments)

    def choose(self, *arguments: Any) -> Kernel:
        kernel = self._kernel or choose(self._job, *arguments)
        if not kernel.is_reference:  # which may only stand in until another has proved itself
            self._kernel, self.run = kernel, kernel.run
        return kernel
