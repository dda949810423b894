"""The gates that run a kernel. Non-finite, shapes and sums judge alike, and differ in their cases."""

import concurrent.futures
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from float8._compat import _torch
from float8.contract.case import REPEAT, Case, Subject
from float8.contract.memory import Memory, as_integers
from float8.contract.oracle import Expected, widened
from float8.kernels.runtime.device import Device

_RUNS = 5

# Runs a kernel once, on operands that are already in place.
Call = Callable[[], Sequence[Tensor]]


class Violation(Exception):
    """A kernel ran, and its result breaks the contract."""


def judge(subject: Subject, case: Case, device: Device) -> float:
    """Returns the largest share of its bound that any element used. Raises Violation, or Refused."""
    memory = Memory(device.handle, has_guards=case.gate != REPEAT and not case.zero_rows)
    operands, arithmetic = case.call(memory), subject.kernel.arithmetic
    call = functools.partial(case.outputs, subject.plan(case, operands, device), operands)
    if case.gate == REPEAT:
        _require_repeats(call(), _reruns(call, device.handle))
        if device.handle.type != "cuda":
            return 0.0
        replays = (("under graph replay", outputs) for outputs in _replays(call))
        if case.is_the_same_in_a_graph:
            _require_repeats(call(), replays)
            return 0.0
        _, outputs = next(replays)
        _require_repeats(outputs, replays)
        return max(compare(*pair) for pair in zip(outputs, case.expected(arithmetic), strict=True))
    with memory:
        outputs = call()
    if damaged := memory.damage():
        raise Violation(f"it wrote to {damaged}")
    return max(compare(*pair) for pair in zip(outputs, case.expected(arithmetic), strict=True))


def compare(output: Tensor, expected: Expected) -> float:
    name, wanted, actual = expected.name, expected.values, widened(output)
    if actual.shape != wanted.shape:
        raise Violation(f"{name} is {list(actual.shape)}, not {list(wanted.shape)}")
    bound = torch.as_tensor(expected.bound, dtype=torch.float64).expand_as(wanted)
    # A sum that meets inf may give NaN instead. An exact result may not.
    is_right = (actual == wanted) | actual.isnan() & (wanted.isnan() | wanted.isinf() & (bound > 0)) | bound.isinf()
    shares = ((actual - wanted).abs() / bound).nan_to_num(math.inf, math.inf).masked_fill(is_right, 0)
    worst = shares.max().item()
    if worst <= 1:
        return worst
    index = tuple(shares.eq(worst).nonzero()[0].tolist())
    excess = f", which is {worst:.3g} times the bound of {bound[index]:.3g} away" if worst < math.inf else ""
    raise Violation(
        f"{name}{list(index)} is {actual[index]:.9g}, not {wanted[index]:.9g}{excess} "
        f"({shares.gt(1).sum()} of {shares.numel()} elements are wrong)"
    )


def _require_repeats(results: Sequence[Tensor], reruns: Iterator[tuple[str, Sequence[Tensor]]]) -> None:
    first = [as_integers(output).cpu() for output in results]
    for occasion, outputs in reruns:
        for before, output in zip(first, outputs, strict=True):
            if changed := int(as_integers(output).cpu().ne(before).sum()):
                raise Violation(f"{changed} of {before.numel()} elements changed {occasion}")


def _reruns(call: Call, device: torch.device) -> Iterator[tuple[str, Sequence[Tensor]]]:
    for run in range(2, _RUNS + 1):
        other_work = torch.full((64 * run, 64 * run), math.nan, device=device)
        other_work @ other_work  # leaves NaN in freed and in shared memory
        del other_work
        yield f"in run {run}", call()
    if device.type == "cuda":
        yield from (("on two streams at once", outputs) for outputs in _on_two_streams(call))
    elif device.type == "cpu":
        yield from (("on two threads at once", outputs) for outputs in _on_two_threads(call))


def _on_two_threads(call: Call) -> list[Sequence[Tensor]]:
    start, threads = threading.Barrier(2), torch.get_num_threads()

    def run(_: int) -> list[Sequence[Tensor]]:
        start.wait()
        torch.set_num_threads(threads)  # a new thread's BLAS may start with another count, and so another order
        return [call() for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return [outputs for runs in pool.map(run, range(2)) for outputs in runs]


def _on_two_streams(call: Call) -> list[Sequence[Tensor]]:
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    _torch.keep_gpu_busy(10**7)  # both queues fill meanwhile, and then start together
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for stream in streams * 3:
        with torch.cuda.stream(stream):
            results.append(call())
    torch.cuda.synchronize()
    return results


def _replays(call: Call) -> Iterator[Sequence[Tensor]]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        call()  # cuBLAS sets up a workspace for each stream
    with torch.cuda.graph(graph, stream=stream):
        outputs = call()
    for _ in range(2):
        for output in outputs:
            as_integers(output).fill_(-1)
        graph.replay()
        yield outputs
