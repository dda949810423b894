"""All that decoding asks of CUDA itself: recording a step, and reading a result without waiting for later work."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from float8._compat._torch import forget_cublas_workspaces


@functools.cache
def _side_stream(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Returns the stream on which to record for this one. torch caches memory for each, so there should be few."""
    return torch.cuda.Stream(stream.device)


def record(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Runs the function once, and returns one that repeats its work. Each repeat overwrites the last one's result."""
    stream, graph = torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
    side = _side_stream(stream)
    side.wait_stream(stream)
    # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes longer than all else.
    with torch.cuda.device(device), torch.cuda.stream(side):
        try:
            function()  # Kernels are compiled and proved here, which they cannot be during a capture.
            free, total = torch.cuda.mem_get_info(device)
            if free < total / 8:  # A capture can neither use nor free what the allocator has cached.
                torch.cuda.empty_cache()
            with _capturing(graph):
                result = function()
        finally:
            stream.wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # The graph needs a workspace in its own memory. torch frees a shared one whenever its compiler records a graph.
        forget_cublas_workspaces()
        stack.callback(forget_cublas_workspaces)
        if gc.isenabled():  # The collector might free another graph, which would end the capture.
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield


def fetch_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the CPU, and returns the function that waits for it."""
    copied, arrival = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    arrival.record(torch.cuda.current_stream(tensor.device))

    def wait() -> Tensor:
        arrival.synchronize()
        return copied

    return wait
