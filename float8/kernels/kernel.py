"""What a kernel declares. It speaks only of itself, and its operation compares it with the others."""

import abc
import fnmatch
import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from float8.recipe import Block

DISABLING_VARIABLE = "FLOAT8_DISABLED_KERNELS"
NO_ESTIMATE = math.inf

# A planned kernel. It takes a call of its operation, whose tensors must be laid out as those that it was planned for.
Run = Callable[[Any], Any]


class Fault(str):
    """A refusal by a kernel that should have been able. It gets a warning, and fails the contract."""


def never_refuses(problem: Any) -> None:
    return None


class Arithmetic(NamedTuple):
    """Where a product may round, beyond float32 sums and one rounding of the result."""

    fp8_run: int = 0  # how many terms fp8 tensor cores sum before float32 takes over; 0 if they are not used
    obeys_fast_accumulation: bool = False  # it makes that run all of K
    rounds_operands: bool = False  # to x's dtype, once they are scaled
    rounds_blocks: bool = False  # the same, but only if the scale changes along K
    may_round_before_bias: bool = False  # torch's libraries do not promise otherwise
    is_mxfp8: bool = False  # it rounds x in groups whose scales are powers of two
    rounds_x_first: bool = False  # a quantized x to its dtype, for any of the products that leave activations alone


class Tiling(abc.ABC):
    """One way in which a kernel can divide its work. The contract tests each at and around its edges."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """A tile's m and n, and one step of k."""

    @property
    @abc.abstractmethod
    def kind(self) -> Hashable:
        """Tilings of one kind run the same code with other sizes."""

    @abc.abstractmethod
    def microseconds(self, problem: Any) -> float: ...

    def fits(self, problem: Any) -> bool:
        """Tells whether the device has the registers and the shared memory for it."""
        return True

    def is_plausible(self, problem: Any) -> bool:
        """Guesses quickly whether the tiling could win, which spares working out most estimates."""
        return True


def best_of(tilings: Sequence[Tiling], problem: Any) -> Tiling | None:
    plausible = [tiling for tiling in tilings if tiling.is_plausible(problem) and tiling.fits(problem)]
    fitting = plausible or [tiling for tiling in tilings if tiling.fits(problem)]
    return min(fitting, key=lambda tiling: tiling.microseconds(problem), default=None)


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    refusal: Callable[[Any], str | None]  # why it cannot do a problem, or None
    plan: Callable[..., Run]  # takes the problem, and then a tiling if the kernel has any
    _: KW_ONLY
    tilings: Sequence[Tiling] = ()
    estimate: Callable[[Any], float] = lambda problem: NO_ESTIMATE  # in microseconds, for a kernel without tilings
    trial: Callable[[Any], str | None] = never_refuses  # a slow refusal, such as a build, that only a winner needs
    proves_itself: Literal["always", "on new hardware", "never"] = "on new hardware"
    is_exact: bool = True  # whether it gives the very values that the reference gives
    arithmetic: Arithmetic = Arithmetic()  # noqa: RUF009
    instruction: str = ""  # a pattern that its PTX must hold

    @property
    def is_reference(self) -> bool:
        return self.name.startswith("reference")

    @property
    def is_cuda(self) -> bool:
        """Whether it is one of the package's own CUDA kernels."""
        return self.name.startswith(("cuda_", "sm90_"))

    def disabled_reason(self) -> str | None:
        """Returns why the user has disabled the kernel. The reference stays, so that every problem has some kernel."""
        is_named = any(fnmatch.fnmatchcase(self.name, glob) for glob in disabling_globs())
        return f"{DISABLING_VARIABLE} names it" if is_named and not self.is_reference else None

    def best_tiling(self, problem: Any) -> Tiling | None:
        return best_of(self.tilings, problem)

    def microseconds(self, problem: Any) -> float:
        tiling = self.best_tiling(problem)
        return tiling.microseconds(problem) if tiling else self.estimate(problem)


def torch_kernel(name: str, function: Callable, refusal: Callable[[Any], str | None] = never_refuses) -> Kernel:
    """Returns a kernel with nothing to plan, whose function takes a call's fields as its arguments."""
    return Kernel(name, refusal, lambda problem: lambda call: function(*call))


def disabling_globs() -> list[str]:
    return os.environ.get(DISABLING_VARIABLE, "").replace(",", " ").split()


def bounded(block: Block, shape: Sequence[int]) -> Block:
    """Returns the block as kernels take it: both sizes are positive, and no larger than the matrix."""
    return min(block[0] or shape[0], shape[0]), min(block[1] or shape[1], shape[1])


def aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor or a copy of it: contiguous, and starting on a 16-byte boundary."""
    usable = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)
