"""How every GPU benchmark measures, and how it prints."""

import concurrent.futures
import contextlib
import functools
import math
import multiprocessing
import os
import statistics
import threading
import time

import torch

ROTATED_BYTES = 200 * 10**6  # four times a Hopper's L2
REPLAYS = 9


def copies_for(weight_bytes):
    """How many copies of a weight a benchmark has to take turns with, so that L2 never holds the next one."""
    return max(2, math.ceil(ROTATED_BYTES / weight_bytes))


def precompiling_threads():
    """A weight's first product starts them. They compile for other numbers of rows, and slow the host."""
    return [thread for thread in threading.enumerate() if thread.name == "float8-precompile"]


def wait_for_precompiling():
    while workers := precompiling_threads():
        workers[0].join()


def graph_time(function, operands=(None,), least_calls=1, replays=REPLAYS):
    """Microseconds per `function(operand)`: the median over replays of a CUDA graph that goes through all operands."""
    calls = list(operands) * math.ceil(least_calls / len(operands))
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function(calls[0])
        wait_for_precompiling()
        graph.capture_begin(_memory_pool())
        for operand in calls:
            function(operand)
        graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:  # the first replay only warms up
            graph.replay()
            event.record()
    torch.cuda.synchronize()
    # Or the next one would be throttled for this one.
    time.sleep(min(events[0].elapsed_time(events[-1]) / 1000, 0.1))
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000 / len(calls)


_kept = {}


def _side_stream():
    return _kept.setdefault("stream", torch.cuda.Stream())


def _memory_pool():
    """One pool for all graphs. It lives as long as some graph uses it."""
    if "graph" not in _kept:
        graph = _kept["graph"] = torch.cuda.CUDAGraph()
        graph.capture_begin()
        torch.zeros(1, device="cuda")
        graph.capture_end()
    return _kept["graph"].pool()


def wall_time(function, calls=1, rounds=REPLAYS, warm_up=True):
    """Microseconds per call on the host's clock, with no graph: the median of several rounds."""
    times = []
    for _ in range(rounds + warm_up):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times[warm_up:])


@contextlib.contextmanager
def processes(contenders):
    """Gives each contender a process, so that its peak memory and its compiler's options are its own."""
    new_worker = functools.partial(concurrent.futures.ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with contextlib.ExitStack() as stack:
        workers = {each: stack.enter_context(new_worker()) for each in contenders}
        for worker in workers.values():
            worker.submit(os.getpid)  # Its first job starts a worker, so now they all import side by side.
        yield workers


def print_machine():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)


def print_row(*cells):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def print_header(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
