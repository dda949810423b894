"""Times calls on any device, for `float8 check --speed`."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_ROUNDS = 5
_GRAPH_MICROSECONDS, _MOST_GRAPH_CALLS = 2000, 64  # A graph is long enough to hide the time that it takes to start.


def microseconds(function: Callable[[Any], object], operands: Sequence[Any], device: torch.device) -> float:
    """Returns the time of one call. The operands take turns, so that no cache holds the next one.

    On a CUDA GPU the calls are a graph, which leaves out Python's time as compiled code does.
    """

    def call_each(repeats: int = 1) -> None:
        for operand in list(operands) * repeats:
            function(operand)

    if device.type != "cuda":
        return _median_on_the_host(call_each, device, _ROUNDS) / len(operands)
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := _stream(device)):
            eager = _median_on_the_host(call_each, device, rounds=1)  # This also sets up cuBLAS on the stream.
            repeats = min(math.ceil(_GRAPH_MICROSECONDS / eager), math.ceil(_MOST_GRAPH_CALLS / len(operands)))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                call_each(repeats)
            ends = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
            for end in ends:
                graph.replay()
                end.record()
        torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(ends))
    return 1000 * milliseconds / (len(operands) * repeats)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Returns one stream for all graphs, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def _median_on_the_host(run: Callable[[], None], device: torch.device, rounds: int) -> float:
    ends = []
    for _ in range(rounds + 1):  # The first only warms up.
        run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        ends.append(time.perf_counter())
    return 1e6 * statistics.median(end - start for start, end in itertools.pairwise(ends))
