"""What the cases of all kernels share."""

import abc
import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8._compat import _torch
from float8.contract.memory import Memory
from float8.contract.oracle import Expected
from float8.kernels.kernel import Arithmetic, Fault, Kernel, Run, Tiling
from float8.kernels.registry import Operation
from float8.kernels.runtime import dry_run
from float8.kernels.runtime.device import Device
from float8.kernels.specs import specs_of
from float8.recipe import FORMATS, WHOLE

GATES = NON_FINITE, REPEAT, SHAPES, SUMS = "non-finite", "repeat", "shapes", "sums"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, FNUZ = FORMATS
ROW, TENSOR, BLOCK = (1, WHOLE), (WHOLE, WHOLE), (128, 128)


class Refused(Exception):
    """The kernel does not take this case, for the reason given."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(abc.ABC):
    """One call of an operation. Its operands depend on nothing but its fields."""

    gate: str = SHAPES
    dtype: torch.dtype = BF16
    fp8: torch.dtype = E4M3
    layout: str = "plain"  # as Memory.place takes it
    zero_rows: int = 0  # these come before the case's own rows, which puts them far into a large matrix
    is_the_same_in_a_graph: bool = True  # or else replays must only equal each other, and be right
    tiling: Tiling | None = None  # in place of the kernel's own choice
    multiprocessors: int | None = None  # fewer than the GPU's make a persistent block take several tiles

    @abc.abstractmethod
    def call(self, memory: Memory) -> Any:
        """Returns the operation's call, with its tensors placed in the memory."""

    @abc.abstractmethod
    def expected(self, arithmetic: Arithmetic) -> list[Expected]: ...

    def outputs(self, run: Run, call: Any) -> Sequence[Tensor]:
        """Runs the kernel, and gives the tensors that `expected` describes."""
        return [output[self.zero_rows :] for output in _torch.tree_leaves(run(call)) if output is not None]

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(str(self).encode()))

    def __str__(self) -> str:
        fields = [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        fields.sort(key=lambda field: field.kw_only is True)
        spelled = (f"{field.name}={getattr(self, field.name)}" for field in fields if field.name != "gate")
        return " ".join(spelled).replace("torch.", "")


class Subject(NamedTuple):
    """A kernel, with the cases that it has to pass."""

    operation: Operation
    kernel: Kernel
    cases: Sequence[Case]

    @property
    def name(self) -> str:
        return self.kernel.name

    def plan(self, case: Case, call: Any, device: Device) -> Run:
        """Raises Refused if the kernel does not take the case."""
        device = device._replace(multiprocessors=case.multiprocessors or device.multiprocessors)
        problem = self.operation.describe(specs_of(call, device))
        refusal = self.operation.refusal(self.kernel, problem)
        if not (refusal or dry_run.is_on()):
            refusal = self.kernel.trial(problem)
        if refusal:
            raise (RuntimeError if isinstance(refusal, Fault) else Refused)(refusal)
        if case.tiling and not case.tiling.fits(problem):
            raise Refused("this GPU has too little shared memory, or too few registers, for the tiling")
        return self.operation.prepare(self.kernel, problem, case.tiling)

    def needs(self, case: Case, device: Device) -> list[Any]:
        """Returns what the case needs compiled on a device, which need not exist.

        It is nothing if the case is refused.
        """
        try:
            return dry_run.needed_by(lambda: self.plan(case, _call_on_the_cpu(case), device))
        except Refused:
            return []


@functools.lru_cache(maxsize=256)
def _call_on_the_cpu(case: Case) -> Any:
    return case.call(Memory(torch.device("cpu")))


def powers_of_two(low: int, high: int, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return 2.0 ** torch.randint(low, high + 1, tuple(shape), generator=generator).float()


def normal_codes(shape: Sequence[int], fp8: torch.dtype, generator: torch.Generator) -> Tensor:
    largest = FORMATS[fp8].largest
    return (torch.randn(tuple(shape), generator=generator) * largest / 3).clamp(-largest, largest).to(fp8)


def plant_non_finite_codes(qdata: Tensor) -> None:
    codes, nan = qdata.view(torch.uint8), FORMATS[qdata.dtype].nan_code
    codes[0, -1], codes[-1, 0] = nan, nan | 0x80
    if qdata.dtype == E5M2:
        codes[2, codes.shape[1] // 2] = 0xFC  # -inf


def plant_non_finite_values(x: Tensor) -> None:
    x[1, -1], x[3, 0], x[4, x.shape[1] // 2] = torch.nan, torch.inf, -torch.inf
