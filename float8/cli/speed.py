"""`float8 check --speed`: one layer's time beside a dense one's, on the user's own device."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from float8.kernels.runtime.device import Device
from float8.recipe import Recipe
from float8.tensor import explain, quantize

SIZE = 4096
RECIPES = {"default": Recipe(), "block": Recipe("block"), "weights only": Recipe(activations="none")}
_GPU_ROWS, _CPU_ROWS = (1, 16, 128, 1024, 4096), (1, 16, 128)
_COPIES = 12  # of the weight, which take turns so that no cache holds the next one
_ROUNDS = 5


def table(device: Device) -> Iterator[str]:
    """Its lines, in Markdown. GPUs before sm80 do not multiply bfloat16, so they are timed in float16."""
    dtype, dense_name = (torch.float16, "fp16") if 0 < device.capability < 80 else (torch.bfloat16, "bf16")
    dense = torch.randn(SIZE, SIZE, dtype=dtype, device=device.handle)
    yield f"F.linear with a weight of {SIZE} x {SIZE}: the speed over {dense_name}'s, and the kernel\n"
    yield f"| Rows | {dense_name}, us | {' | '.join(RECIPES)} |"
    yield "|---" * (2 + len(RECIPES)) + "|"
    weights = [quantize(dense, recipe) for recipe in RECIPES.values()]
    for rows in _CPU_ROWS if dense.is_cpu else _GPU_ROWS:
        x = torch.randn(rows, SIZE, dtype=dtype, device=device.handle)
        baseline = _microseconds(x, dense)
        cells = (f"{baseline / _microseconds(x, weight):.2f}x {explain(x, weight).kernel}" for weight in weights)
        yield f"| {rows} | {baseline:.1f} | {' | '.join(cells)} |"


@torch.no_grad()
def _microseconds(x: Tensor, weight: Tensor) -> float:
    copies = [weight.clone() for _ in range(_COPIES)]
    run: Callable[[], None] = functools.partial(_multiply_each, x, copies)
    run()
    if x.is_cuda:  # a graph leaves out Python's time, as compiled code does
        with torch.cuda.device(x.device), torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            for _ in range(repeats := 1 + 512 // (len(x) + 64)):
                run()
        return _median_seconds(graph.replay, x.device) * 1e6 / (_COPIES * repeats)
    return _median_seconds(run, x.device) * 1e6 / _COPIES


def _multiply_each(x: Tensor, weights: Sequence[Tensor]) -> None:
    for weight in weights:
        F.linear(x, weight)


def _median_seconds(run: Callable[[], None], device: torch.device) -> float:
    ends = []
    for _ in range(_ROUNDS + 1):
        run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        ends.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(ends))
