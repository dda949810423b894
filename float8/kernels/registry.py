"""The registry of operations, the choice of a kernel for each problem, and the one cache of planned kernels."""

import contextlib
import fnmatch
import functools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from float8.kernels import proof
from float8.kernels.kernel import DISABLING_VARIABLE, Kernel, Run, Tiling, disabling_globs
from float8.kernels.runtime import dry_run
from float8.kernels.runtime.device import Device
from float8.kernels.specs import moved_to, specs_of

OPERATIONS: list["Operation"] = []
_played_card: ContextVar[Device | None] = ContextVar("played_card", default=None)


class Operation:
    """Something that several kernels can do. Making one registers it, and calling it runs the best of them.

    A call is one named tuple that starts with a tensor. Its problem is that tuple with specs in place of tensors, and
    has a method `sample` that gives a small problem which runs the same code. The last kernel is the reference.
    """

    def __init__(self, name: str, kernels: list[Any], contract: str) -> None:
        self.name = name
        self.kernels = kernels
        self.contract = contract  # the name of the module that has its `cases` and `CONTROLS`
        OPERATIONS.append(self)

    def __call__(self, call: Any) -> Any:
        return self.plan(specs_of(call))(call)

    def plan(self, specs: Any) -> Run:
        """Returns the function for all calls whose tensors are laid out as these specs say."""
        if card := _played_card.get():
            specs = moved_to(card, specs)
        if dry_run.is_on():
            return self.prepare(self.choose(problem := self.describe(specs)), problem)
        if proof.postponed and not torch.cuda.is_current_stream_capturing():
            proof.postponed.clear()
            cached_plan.cache_clear()
        return cached_plan(self, specs)

    def choose(self, problem: Any) -> Any:
        if dry_run.is_on():  # Its launches cannot run, so any proof would fail.
            return self.ranked(problem)[0]
        _warn_of_idle_globs(*disabling_globs())
        for kernel in self.kernels:
            proof.warn_of_fault(kernel, self.refusal(kernel, problem))
        return next(kernel for kernel in self.ranked(problem) if self.failure(kernel, problem) is None)

    def ranked(self, problem: Any) -> list[Any]:
        """Returns the kernels that can do the problem, in the order in which they are tried."""
        return self.fastest_first([kernel for kernel in self.kernels if self.refusal(kernel, problem) is None], problem)

    def failure(self, kernel: Kernel, problem: Any) -> str | None:
        """Returns what goes wrong when a kernel that does not refuse the problem is tried."""
        return proof.warn_of_fault(kernel, kernel.trial(problem) or proof.failure(self, kernel, problem))

    def explain(self, call: Any) -> "Explanation":
        problem = self.describe(specs_of(call))
        chosen, ranked = self.choose(problem), self.ranked(problem)
        refusals = {kernel.name: self.refusal(kernel, problem) or kernel.trial(problem) for kernel in self.kernels}
        refusals |= {kernel.name: self.failure(kernel, problem) for kernel in ranked[: ranked.index(chosen)]}
        return Explanation(chosen.name, refusals)

    # An operation may override any of the methods below.

    def describe(self, specs: Any) -> Any:
        """Checks a call's specs, and gives its problem."""
        return specs

    def device(self, problem: Any) -> Device:
        return problem[0].device

    def refusal(self, kernel: Any, problem: Any) -> str | None:
        """Returns why the kernel cannot do the problem, short of trying it."""
        return kernel.disabled_reason() or kernel.refusal(problem)

    def fastest_first(self, kernels: list[Any], problem: Any) -> list[Any]:
        """Sorts kernels by their estimates. Those with equal ones, or with none, keep their order."""
        return sorted(kernels, key=lambda kernel: kernel.microseconds(problem)) if len(kernels) > 1 else kernels

    def prepare(self, kernel: Any, problem: Any, tiling: Tiling | None = None) -> Run:
        tiling = tiling or kernel.best_tiling(problem)
        return kernel.plan(problem, tiling) if tiling else kernel.plan(problem)

    def prepare_best(self, problem: Any) -> Run:
        return self.prepare(self.choose(problem), problem)

    def example(self, kernel: Any, sample: Any) -> tuple[Any, Any]:
        """Returns a random call on which the kernel can prove itself, and the reference's result."""
        call = proof.random_call(sample, torch.Generator().manual_seed(0))
        return call, self.prepare(self.kernels[-1], sample)(call)


@functools.lru_cache(maxsize=8192)
def cached_plan(operation: Operation, specs: Any) -> Run:
    return operation.prepare_best(operation.describe(specs))


@contextlib.contextmanager
def playing(card: Device) -> Iterator[None]:
    """Plans for the card whatever a running kernel calls meanwhile.

    Plans inside a plan get their device from its specs. But a call has only tensors, which know just the real GPU.
    """
    token = _played_card.set(card)
    try:
        yield
    finally:
        _played_card.reset(token)


@functools.cache
def _warn_of_idle_globs(*globs: str) -> None:
    names = [kernel.name for operation in OPERATIONS for kernel in operation.kernels]
    if idle := [glob for glob in globs if not fnmatch.filter(names, glob)]:
        message = f"{DISABLING_VARIABLE} has {', '.join(idle)}, which no kernel matches. They are {', '.join(names)}"
        warnings.warn(message, stacklevel=1)


class Explanation:
    """The kernel that a call takes, and why each other one does not run."""

    def __init__(self, kernel: str, refusals: dict[str, str | None]) -> None:
        self.kernel = kernel
        self.refusals = {name: reason for name, reason in refusals.items() if reason is not None}
        self._names = list(refusals)

    def __repr__(self) -> str:
        def verdict(name: str) -> str:
            return "runs" if name == self.kernel else self.refusals.get(name, "could run, but comes later")

        width = max(map(len, self._names))
        return "\n".join(
            f"{'*' if name == self.kernel else ' '} {name:{width}}  {verdict(name)}" for name in self._names
        )
