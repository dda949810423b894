"""The cases and controls for AdamW's step. The weight, its scales and every bit of the state must be exact."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from float8.contract import oracle
from float8.contract.case import (
    BF16,
    BLOCK,
    E5M2,
    FNUZ,
    FP16,
    FP32,
    NON_FINITE,
    REPEAT,
    ROW,
    TENSOR,
    Case,
    normal_codes,
    plant_non_finite_codes,
    plant_non_finite_values,
    powers_of_two,
)
from float8.contract.controls import LOST_NAN, NEIGHBOUR, Bug, patched
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, widened
from float8.kernels.adamw.problem import AdamWStep
from float8.kernels.kernel import Arithmetic, Kernel, Run
from float8.kernels.registry import Operation
from float8.recipe import FORMATS, Block, grid_shape
from float8.reference.adamw import LARGEST_RATIO, Coefficients
from float8.reference.stochastic import random_bits

_SEED = torch.tensor(0x1234_5678_9ABC_DEF1)
_SMALLEST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class _Ladder:
    """The magnitudes of a floating-point format, counted upward from zero, in float64."""

    mantissa_bits: int
    smallest_normal: float

    def value(self, rung: Tensor) -> Tensor:
        per_binade = 2**self.mantissa_bits
        binade = (rung // per_binade - 1).clamp(min=0)
        return (rung - binade * per_binade).double() / per_binade * self.smallest_normal * 2.0 ** binade.double()

    def rung(self, magnitude: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        # A subnormal is first rounded to the float32 ulp of the smallest normal number.
        lift = (magnitude < self.smallest_normal).double() * self.smallest_normal
        normals = (widened(magnitude + lift) - lift) / self.smallest_normal
        binade = torch.frexp(normals.clamp(min=1)).exponent.double() - 1
        return ((normals / 2.0**binade + binade) * 2**self.mantissa_bits + noise).floor().long()


_SECOND, _FIRST = _Ladder(3, _SMALLEST_NORMAL), _Ladder(2, 2.0**-6)


def _ladder_of(dtype: torch.dtype, more_bits: int) -> _Ladder:
    mantissa_bits = FORMATS[dtype].mantissa_bits if dtype in FORMATS else round(-math.log2(torch.finfo(dtype).eps))
    return _Ladder(mantissa_bits + more_bits, torch.finfo(dtype).smallest_normal)


def _unit(second: Tensor) -> Tensor:
    return 2.0 ** (torch.frexp(second.clamp(min=_SMALLEST_NORMAL / 2).sqrt()).exponent.double() - 1)


def _moments(words: Tensor, grad: Tensor, c: Coefficients, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the clamped ratio of the moments, and their part of the state. Each `widened` is one rounding."""
    second = _SECOND.value(words // 2**13)
    first = _FIRST.value(words // 2**6 % 2**6) * _unit(second) * (1 - 2 * (words // 2**12 % 2))
    first = widened(widened(first * c.beta1) + widened(grad * c.gradient_share))
    second = widened(widened(second * c.beta2) + widened(widened(grad * grad) * c.square_share))
    second = second.clamp(min=_SMALLEST_NORMAL)
    ratio = widened(first / widened(widened(second.sqrt()) + c.eps)).clamp(-LARGEST_RATIO, LARGEST_RATIO)
    second_rung = _SECOND.rung(second, noise)
    first_rung = _FIRST.rung(widened(first.abs() / _unit(_SECOND.value(second_rung))), noise).clamp(max=63)
    return ratio, second_rung * 2**13 + (first < 0) * 2**12 + first_rung * 2**6


def _roomy_scale(codes: Tensor, scale: Tensor, block: Block, c: Coefficients, fp8: torch.dtype) -> Tensor:
    scale, sign = scale.abs(), scale.sign()
    needed = widened(widened(oracle.block_amax(codes, block) * scale) + widened(c.step_size * LARGEST_RATIO))
    scale = scale.where(scale > _SMALLEST_NORMAL, oracle.fitting_scale(needed, fp8))
    was_fitted = scale == oracle.fitting_scale(needed, fp8)
    while (is_short := (needed > widened(scale * FORMATS[fp8].largest)) & ~was_fitted).any():
        scale = scale.where(~is_short, 2 * scale)
    return scale * sign


@dataclass(frozen=True)
class StepCase(Case):
    shape: tuple[int, ...]
    block: Block | None = ROW  # None for a dense weight
    dense: torch.dtype = BF16
    step_size: float = 1e-3
    eps: float = 1e-8
    is_taken: bool = True

    def coefficients(self) -> Tensor:
        return torch.tensor([self.is_taken, 0.9, 0.1, 0.999, 0.001, self.eps, self.step_size, 1e-4])

    def weight(self, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
        """Returns a weight with zeros and subnormals, in which some blocks outgrow their scales and others do not."""
        shrinkage = powers_of_two(-20, 0, self.shape, generator).where(
            torch.rand(self.shape, generator=generator) < 0.2, 1.0
        )
        if self.block is None:
            return (torch.randn(self.shape, generator=generator) * shrinkage).to(self.dense), None
        grid = grid_shape(self.shape, self.block)
        values = normal_codes(self.shape, self.fp8, generator).float() * shrinkage
        values[..., 1:2, :] /= 4
        scale = powers_of_two(-12, 2, grid, generator) * (1 + torch.rand(grid, generator=generator))
        scale /= FORMATS[self.fp8].largest
        if scale.numel() > 2:
            scale.view(-1)[2] = _SMALLEST_NORMAL  # as a block of zeros has it
            scale.view(-1)[-1] *= -1
        return values.to(self.fp8), scale

    def operands(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Returns the weight, its scales, the gradient and the words of the state."""
        generator = self.generator()
        weight, scale = self.weight(generator)
        lowest, highest = (-20, 10) if self.dtype == FP16 else (-90, 40)  # the squares of the smallest underflow
        sizes = powers_of_two(lowest, highest, self.shape, generator)
        grad = torch.randn(self.shape, generator=generator) * sizes
        words = _SECOND.rung(sizes.double().square()) * 2**13 + torch.randint(2**18, self.shape, generator=generator)
        grad.view(-1)[::7], words.view(-1)[::5] = 0, words.view(-1)[::5] % 2**6  # these have no gradient, or no past
        if self.gate == NON_FINITE:
            if self.is_taken:
                (plant_non_finite_values if scale is None else plant_non_finite_codes)(weight)
            else:
                plant_non_finite_values(grad)
        return weight, scale, grad.to(self.dtype), words

    def call(self, memory: Memory) -> AdamWStep:
        weight, scale, grad, words = self.operands()

        def place(tensor: Tensor) -> Tensor:
            return memory.place(tensor, zero_rows=self.zero_rows)

        state = tuple(place((words >> shift & 0xFF).to(torch.uint8)) for shift in (0, 8, 16))
        grad = place(grad) if self.layout == "plain" else memory.place(grad.flatten(), self.layout).view(self.shape)
        numbers = memory.place(self.coefficients()), memory.place(_SEED)
        return AdamWStep(
            place(weight), None if scale is None else place(scale), self.block or TENSOR, grad, state, *numbers
        )

    def outputs(self, run: Run, call: AdamWStep) -> Sequence[Tensor]:
        return super().outputs(run, call.with_own_outputs())

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        weight, scale, grad, words = self.operands()
        values, scale = widened(weight), None if scale is None else scale.double()
        if self.is_taken:
            values, scale, words = self.stepped(values, scale, grad.double(), words)
        results = (
            [Expected("weight", values)] if scale is None else [Expected("qdata", values), Expected("scale", scale)]
        )
        return results + [Expected(f"byte_{index}", (words >> 8 * index & 0xFF).double()) for index in range(3)]

    def stepped(self, old: Tensor, scale: Any, grad: Tensor, words: Tensor) -> tuple[Tensor, Any, Tensor]:
        c, dtype = Coefficients(*self.coefficients().double()), self.dense if self.block is None else self.fp8
        random = random_bits(_SEED, self.zero_rows * self.shape[-1], old.numel())
        noise = (random.view(self.shape).double() + 0.5) / 2**16
        ratio, moments = _moments(words, grad, c, noise)

        finite = old.nan_to_num(0.0, 0.0, 0.0)
        shrinkage, step_size = torch.ones_like(old), c.step_size
        if self.block is not None:
            matrices, grids = finite.view(-1, *self.shape[-2:]), scale.view(-1, *scale.shape[-2:])
            roomy = torch.stack(
                [_roomy_scale(*pair, self.block, c, dtype) for pair in zip(matrices, grids, strict=True)]
            )
            before, after = (
                torch.stack([oracle.spread(grid, self.block, old.shape[-2:]) for grid in each]).view(self.shape)
                for each in (grids, roomy)
            )
            shrinkage, step_size, scale = widened(before / after), widened(step_size / after), roomy.view(scale.shape)

        def moved(values: Tensor) -> Tensor:
            values = widened(values * shrinkage)
            return widened(values - widened(widened(ratio * step_size) + widened(values * c.decay)))

        if dtype == FP32:
            return moved(finite).where(old.isfinite(), old), scale, moments
        coarse, fine = _ladder_of(dtype, 0), _ladder_of(dtype, 6)
        position = fine.rung(finite.abs()) * finite.sign().long() + words % 64 - 32
        values = moved(fine.value(position.abs()) * position.sign())
        highest = fine.rung(torch.tensor(torch.finfo(dtype).max, dtype=torch.float64)) + 31
        position = fine.rung(values.abs(), noise).minimum(highest) * values.sign().long() + 32
        new = coarse.value((position // 64).abs()) * position.sign()
        return new.where(old.isfinite(), old), scale, moments + position % 64 * old.isfinite()


CASES = [
    StepCase((5, 4104)),
    StepCase((131, 264), BLOCK),
    StepCase((2, 33, 136), TENSOR),
    StepCase((1, 1), dtype=FP32),
    StepCase((3, 9, 40), eps=0.0, step_size=0.3),
    StepCase((7, 1031), dtype=FP16, fp8=E5M2, step_size=2e-5),
    StepCase((19, 1000), (1, 128), layout="odd"),
    StepCase((2, 31, 71), (3, 20), dtype=FP32, fp8=FNUZ),
    StepCase((67, 131), TENSOR, dtype=FP16, fp8=E5M2),
    StepCase((9, 64), (1, 32), step_size=0.0),
    StepCase((3, 2744), None),
    StepCase((4099,), None, FP16, dtype=FP16, step_size=2e-5),
    StepCase((16, 264), None, FP32, dtype=FP32, eps=0.0),
    StepCase((5, 3, 3, 3), None, FP32, dtype=FP32),
    StepCase((8, 64), gate=NON_FINITE),
    StepCase((8, 64), gate=NON_FINITE, is_taken=False),
    StepCase((7, 53), TENSOR, gate=NON_FINITE, is_taken=False, dtype=FP32),
    StepCase((7, 53), TENSOR, gate=NON_FINITE, dtype=FP16, fp8=E5M2),
    StepCase((7, 53), gate=NON_FINITE, dtype=FP32, fp8=FNUZ),
    StepCase((8, 64), None, gate=NON_FINITE),
    StepCase((7, 53), None, FP32, gate=NON_FINITE, dtype=FP32),
    StepCase((131, 264), BLOCK, gate=REPEAT),
    StepCase((2, 33, 136), TENSOR, gate=REPEAT),
    StepCase((8, 4096), zero_rows=2**19),
]

_VALUE, _KERNEL = "adamw_value.cuh", "adamw.cu"
CONTROLS = [
    patched("cuda_adamw", Bug(name), *patch)
    for name, *patch in (
        ("a second moment that stalls", _VALUE, "(second, noise)", "(second, 1u << 31)"),
        ("an update that is rounded away", _VALUE, "(fabsf(value), noise)", "(fabsf(value), 1u << 31)"),
        ("a root that is slightly off", _VALUE, "root) + eps", "root) * 1.001f + eps"),
        ("squares that underflow to zero", _VALUE, "c.square_share, SMALLEST_NORMAL", "c.square_share, 0.f"),
        ("a scale that does not grow", _KERNEL, "if (needed <= scale * Fp8::LARGEST)", "if (true)"),
    )
]
CONTROLS += [
    patched("cuda_adamw", NEIGHBOUR, _KERNEL, "a.old_scale[block]", "a.old_scale[block & ~1]"),
    patched("cuda_adamw", LOST_NAN, _KERNEL, "!is_number<WEIGHT>(weights[i])", "false"),
    patched(
        "cuda_adamw",
        Bug("a skipped step that is stored", NON_FINITE, lambda case: not case.is_taken),
        _KERNEL,
        "c.is_taken != 0.f",
        "true",
    ),
]


def cases(operation: Operation, kernel: Kernel, every_tiling: bool) -> list[StepCase]:
    return CASES
