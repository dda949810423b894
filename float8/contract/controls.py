"""Planted bugs. Each is made at check time from a real kernel, and one of that kernel's own cases must catch it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from float8.contract.case import BF16, E4M3, NON_FINITE, REPEAT, SHAPES, SUMS, Case, Subject
from float8.kernels.runtime.cpu import compiler as cpu_compiler
from float8.kernels.runtime.cuda import compiler as cuda_compiler
from float8.kernels.runtime.device import Device


class Bug(NamedTuple):
    name: str
    gate: str = SHAPES  # the one that must catch it
    reaches: Callable[[Any], Any] = lambda case: True  # whether a case runs the planted code

    def where(self, reaches: Callable[[Any], Any]) -> "Bug":
        return self._replace(reaches=reaches)


LOW_PRECISION = Bug("a low-precision sum", SUMS)
DROPPED_TAIL = Bug("a dropped K tail")
NEIGHBOUR = Bug("a scale from the neighbouring block")
LOST_NAN = Bug("a lost NaN", NON_FINITE)
WRONG_EXPERT = Bug("a row sent to the wrong expert")
VARYING = Bug("a result that varies", REPEAT)

ROUNDED_IN_CUDA = "BF16::widen(BF16::narrow({}))".format


@dataclass(frozen=True)
class Patch:
    """Replaces the one place where `old` stands in a file. In `new`, {old} stands for it."""

    file: str
    old: str
    new: str

    def files(self) -> tuple[tuple[str, str], ...]:
        text = (cpu_compiler.read_sources() | cuda_compiler.read_sources())[self.file]
        if text.count(self.old) != 1:
            raise ValueError(f"{self.file} must hold {self.old!r} once, but holds it {text.count(self.old)} times")
        return ((self.file, text.replace(self.old, self.new.replace("{old}", self.old))),)

    def __call__(self, subject: Subject, device: Device) -> tuple[Subject, Device]:
        return subject, device._replace(edited_files=self.files())


class Control(NamedTuple):
    kernel: str
    bug: Bug
    plant: Callable[[Subject, Device], tuple[Subject, Device]]  # it changes the kernel, or what the device compiles
    capability: int | None = None  # the only GPU that has this bug
    capabilities: range = range(1000)  # those that compile the patched code

    def only_for(self, capabilities: range) -> "Control":
        return self._replace(capabilities=capabilities)

    def cases(self, subject: Subject) -> list[Case]:
        """Returns cases in the dtypes that patches are written for.

        The first that the kernel accepts must catch the bug.
        """
        usual = (case for case in subject.cases if (case.gate, case.dtype, case.fp8) == (self.bug.gate, BF16, E4M3))
        return list(filter(self.bug.reaches, usual))

    def needs(self, subject: Subject, device: Device) -> list[Any]:
        subject, device = self.plant(subject, device)
        return next(filter(None, (subject.needs(case, device) for case in self.cases(subject))), [])


def patched(kernel: str, bug: Bug, file: str, old: str, new: str) -> Control:
    return Control(kernel, bug, Patch(file, old, new))
