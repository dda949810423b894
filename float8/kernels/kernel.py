"""What a kernel declares about itself. It speaks only of itself: `dispatch.py` compares it with the others."""

import abc
import fnmatch
import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels.gemm.problem import Matmul
from float8.recipe import WHOLE, Block

DISABLING_VARIABLE = "FLOAT8_DISABLED_KERNELS"
NO_ESTIMATE = math.inf


class Fault(str):
    """A refusal by a kernel that should have been able. It gets a warning, and fails the contract."""


def never_refuses(*job: Any) -> None:
    return None


@dataclass(frozen=True)
class Kernel:
    name: str
    refusal: Callable[..., str | None]  # why it cannot do a job, or None
    run: Callable[..., Any]
    depends_on_torch_build: bool = field(default=False, kw_only=True)  # so it proves itself on every machine
    is_exact: bool = field(default=True, kw_only=True)  # of a job that is no product: it gives the reference's values

    @property
    def is_reference(self) -> bool:
        return self.name.startswith("reference")

    def disabled_reason(self) -> str | None:
        """The reference stays, so that every job has some kernel."""
        is_named = any(fnmatch.fnmatchcase(self.name, glob) for glob in disabling_globs())
        return f"{DISABLING_VARIABLE} names it" if is_named and not self.is_reference else None


def disabling_globs() -> list[str]:
    return os.environ.get(DISABLING_VARIABLE, "").replace(",", " ").split()


class Arithmetic(NamedTuple):
    """Where a product may round, beyond float32 sums and one rounding of the result."""

    fp8_run: int = 0  # how many terms fp8 tensor cores sum before float32 takes over; 0 if they are not used
    obeys_fast_accumulation: bool = False  # it makes that run all of K
    rounds_operands: bool = False  # to x's dtype, once they are scaled
    rounds_blocks: bool = False  # the same, but only if the scale changes along K
    may_round_before_bias: bool = False  # torch's libraries do not promise otherwise
    is_mxfp8: bool = False  # with powers of two as the weight's scales, it rounds x to such groups too


class Layout(NamedTuple):
    """Of a weight and its scales."""

    block: Block
    is_transposed: bool = False  # its columns are contiguous, as a gradient finds them


ROW_AND_BLOCK_SCALES = Layout((128, 128)), Layout((1, WHOLE))


class Tiling(abc.ABC):
    """One way in which a kernel can divide a product. The contract tests each at and around its edges."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """A tile's m and n, and one step of k."""

    @property
    @abc.abstractmethod
    def kind(self) -> Hashable:
        """Tilings of one kind run the same code with other sizes."""

    def fits(self, p: Matmul) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class MatmulKernel(Kernel):
    """`refusal` and `run` take a Matmul, and `run` may take a tiling too. It returns a Multiply."""

    arithmetic: Arithmetic = Arithmetic()  # noqa: RUF009
    microseconds: Callable[[Matmul], float] = lambda p: NO_ESTIMATE
    trial: Callable[[Matmul], str | None] = never_refuses  # a slow refusal, such as a build, that only a winner needs
    groupings: tuple[str | None, ...] = (None,)  # those of a Matmul that it takes
    # Siblings with equal keys go to `run` together. Each must still give the bytes that it gives alone.
    sharing_key: Callable[[Matmul], Hashable] | None = None
    # Of the package's CUDA kernels:
    variant: Callable[[Matmul], Any] | None = None  # what `run` would compile
    choose_tiling: Callable[[Matmul], Tiling] | None = None
    tilings: Sequence[Tiling] = ()
    layouts: Sequence[Layout] = ROW_AND_BLOCK_SCALES  # those that compile to different code
    n_multiple: int = 1
    instruction: str = ""  # a pattern that its PTX must hold

    @property
    def multiplies_fp8(self) -> bool:
        """Then it is handed x as Quantized [m, k], and biases that start on 16-byte boundaries."""
        return self.arithmetic.fp8_run > 0


def fp8_cores_refusal(p: Matmul) -> str | None:
    if not p.device.capability:
        return "needs an NVIDIA GPU"
    if p.device.capability < 89:
        return f"needs fp8 tensor cores (sm89 or newer), and this GPU is sm{p.device.capability}"
    return "NVIDIA's tensor cores do not read e4m3fnuz" if p.weight.dtype == torch.float8_e4m3fnuz else None


def weight_only_refusal(p: Matmul) -> str | None:
    if p.must_quantize_activations:
        return f"does not quantize activations, and the recipe's are {p.activations!r}"
    return None


def bounded(block: Block, shape: Sequence[int]) -> Block:
    """The block as kernels take it: both sizes are positive, and no larger than the matrix."""
    return min(block[0] or shape[0], shape[0]), min(block[1] or shape[1], shape[1])


def aligned(tensor: Tensor) -> Tensor:
    """The tensor or a copy of it: contiguous, and starting on a 16-byte boundary."""
    usable = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)
