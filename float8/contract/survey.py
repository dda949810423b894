"""Times every kernel that could have run each operation's speed cases. `report.py` writes and reads the results."""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8._compat._torch import tree_leaves, tree_map_only
from float8.contract import timing
from float8.contract.memory import as_integers
from float8.kernels import proof
from float8.kernels.kernel import NO_ESTIMATE, Kernel, Tiling
from float8.kernels.registry import Operation
from float8.kernels.runtime import dry_run

ROTATED_BYTES, _MOST_COPIES = 2**28, 32  # twice the largest L2
_TILINGS_OF_A_KERNEL = 3


class SpeedCase(NamedTuple):
    """A call of a size that users meet."""

    label: str  # It is unique within the operation, and holds no "|".
    specs: Any  # the call, with a TensorSpec for each tensor
    complete: Callable[[Any], Any] = lambda call: call  # replaces the tensors for which random values will not do
    dense: Callable[[Any], object] | None = None  # does the call's job as a program without float8 would


class Way(NamedTuple):
    kernel: Kernel
    tiling: Tiling | None

    @property
    def name(self) -> str:
        """The kernel's name, and a digest of the tiling which stays the same when the kernel gains or loses others."""
        if self.tiling is None:
            return self.kernel.name
        return f"{self.kernel.name}/{zlib.crc32(repr(self.tiling).encode()) % 2**16:04x}"


class Result(NamedTuple):
    operation: Operation
    case: SpeedCase
    times: dict[Way, float]  # in microseconds. The first way is the one that float8 chooses
    dense_time: float | None = None

    @property
    def chosen(self) -> Way:
        return next(iter(self.times))

    @property
    def fastest(self) -> Way:
        return min(self.times, key=self.times.__getitem__)

    @property
    def loss(self) -> float:
        """The chosen way's time over the fastest one's."""
        return self.times[self.chosen] / self.times[self.fastest]


def ways(operation: Operation, problem: Any) -> list[Way]:
    """Returns each able kernel with its likeliest tilings, in the order in which float8 prefers them.

    A reference with no estimate is left out unless it is alone, since it is not meant to be fast.
    """
    kernels, found = operation.ranked(problem), []
    for kernel in kernels:
        if kernel.is_reference and len(kernels) > 1 and kernel.microseconds(problem) == NO_ESTIMATE:
            continue
        fitting = (tiling for tiling in kernel.tilings if tiling.fits(problem))
        by_estimate = sorted(fitting, key=lambda tiling: tiling.microseconds(problem))
        tilings = list(dict.fromkeys([kernel.best_tiling(problem), *by_estimate]))
        found += [Way(kernel, tiling) for tiling in tilings[:_TILINGS_OF_A_KERNEL]]
    return found


def needs(operation: Operation, case: SpeedCase) -> list[Any]:
    """Returns what the case's ways need compiled."""
    problem, found = operation.describe(case.specs), []
    for kernel, tiling in ways(operation, problem):
        with contextlib.suppress(Exception):  # Such a kernel fails its trial or its proof, with a warning.
            found += dry_run.needed_by(functools.partial(operation.prepare, kernel, problem, tiling))
    return found


@torch.no_grad()
def measure(operation: Operation, case: SpeedCase) -> Result:
    problem = operation.describe(case.specs)
    device, chosen = operation.device(problem).handle, operation.choose(problem)
    trusted = [way for way in ways(operation, problem) if operation.failure(way.kernel, problem) is None]
    calls, times = _calls(case, device), {}
    for way in dict.fromkeys([Way(chosen, chosen.best_tiling(problem)), *trusted]):
        times[way] = timing.microseconds(operation.prepare(way.kernel, problem, way.tiling), calls, device)
    return Result(operation, case, times, timing.microseconds(case.dense, calls, device) if case.dense else None)


def _calls(case: SpeedCase, device: torch.device) -> Sequence[Any]:
    """Returns copies of a random call. They share its first tensor, which a model would just have computed."""
    generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(0)
    call = case.complete(proof.random_call(case.specs, generator))
    first, *others = (leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor))

    def copy(tensor: Tensor) -> Tensor:
        return tensor if tensor is first else as_integers(tensor).clone().view(tensor.dtype)

    count = min(_MOST_COPIES, math.ceil(ROTATED_BYTES / sum(tensor.nbytes for tensor in (first, *others))))
    return [call, *(tree_map_only(Tensor, copy, call) for _ in range(count - 1))]
