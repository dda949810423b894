"""What the cases of all kernels share."""

import abc
import dataclasses
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from float8.contract.memory import Memory
from float8.contract.oracle import Expected
from float8.kernels.kernel import Arithmetic, Fault, Kernel
from float8.kernels.runtime.device import Device
from float8.recipe import FORMATS, WHOLE

GATES = NON_FINITE, REPEAT, SHAPES, SUMS = "non-finite", "repeat", "shapes", "sums"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, FNUZ = FORMATS
ROW, TENSOR, BLOCK = (1, WHOLE), (WHOLE, WHOLE), (128, 128)

# Runs a kernel once, on operands that are already in place.
Call = Callable[[], Sequence[Tensor]]


class Refused(Exception):
    """The kernel does not take this case, for the reason given."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(abc.ABC):
    """One call of a kernel. Its operands depend on nothing but its fields."""

    gate: str = SHAPES
    dtype: torch.dtype = BF16
    fp8: torch.dtype = E4M3
    layout: str = "plain"  # as Memory.place takes it
    zero_rows: int = 0  # these come before the case's own rows, which puts them far into a large matrix
    is_the_same_in_a_graph: bool = True  # or else replays must only equal each other, and be right

    @abc.abstractmethod
    def bind(self, kernel: Kernel, device: Device, memory: Memory) -> Call:
        """Places the operands and prepares the call, or raises Refused."""

    @abc.abstractmethod
    def expected(self, arithmetic: Arithmetic) -> list[Expected]: ...

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(str(self).encode()))

    def __str__(self) -> str:
        fields = [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        fields.sort(key=lambda field: field.kw_only is True)
        spelled = (f"{field.name}={getattr(self, field.name)}" for field in fields if field.name != "gate")
        return " ".join(spelled).replace("torch.", "")


def require(refusal: str | None) -> None:
    if isinstance(refusal, Fault):
        raise RuntimeError(refusal)
    if refusal:
        raise Refused(refusal)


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
