"""Expected results in float64 on the CPU, with bounds. None of it uses the arithmetic that it judges."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from float8.kernels.kernel import Arithmetic
from float8.recipe import Block
from float8.reference.stochastic import random_bits

_FLOAT32_ULP = 2.0**-23  # a whole ulp for each addition, since tensor cores truncate
_FP8_CORE_ULP = 2.0**-13


class Expected(NamedTuple):
    """An output. Its bound is 0 where it must be exact, and inf where it may hold anything."""

    name: str
    values: Tensor
    bound: Tensor | float = 0.0


class Operand(NamedTuple):
    """The unscaled values of a matrix and the scale of each, both in float64."""

    codes: Tensor
    scales: Tensor
    smallest_normal: float = 0.0


def widened(tensor: Tensor) -> Tensor:
    return tensor.cpu().float().double()


def spread(grid: Tensor, block: Block, shape: torch.Size) -> Tensor:
    """Returns a value for each element, from one for each block."""
    rows, columns = (torch.arange(size) // (side or size) for size, side in zip(shape, block, strict=True))
    return grid[rows][:, columns]


def block_amax(values: Tensor, block: Block) -> Tensor:
    amax = values.abs()
    for dim, side in enumerate(block):
        amax = torch.stack([part.amax(dim) for part in amax.split(side or amax.shape[dim], dim)], dim)
    return amax


def fitting_scale(amax: Tensor, fp8: torch.dtype, bounds: tuple[float, float] = (0.0, math.inf)) -> Tensor:
    scale = widened(widened(amax.clamp(*bounds)) / torch.finfo(fp8).max).clamp(min=2.0**-126)
    return scale.where(amax.isfinite(), math.nan)


def rounded(values: Tensor, fp8: torch.dtype, noise: Tensor | None = None) -> Tensor:
    """Rounds to the nearest fp8 value, or with noise in (0, 1) to the upper neighbour if the noise reaches it."""
    ladder = widened(torch.arange(128, dtype=torch.uint8).view(fp8))
    ladder = ladder[ladder.isfinite()]
    magnitude = values.abs().clamp(max=ladder[-1]).contiguous()
    below = (torch.bucketize(magnitude, ladder, right=True) - 1).clamp(0, len(ladder) - 2)
    fraction = (magnitude - ladder[below]) / (ladder[below + 1] - ladder[below])
    goes_up = (fraction > 0.5) | (fraction == 0.5) & (below % 2 == 1) if noise is None else fraction + noise >= 1
    return ladder[below + goes_up].copysign(values).where(~values.isnan(), math.nan)


def rounded_stochastically(values: Tensor, fp8: torch.dtype, seed: Tensor, first_index: int) -> Tensor:
    noise = (random_bits(seed, first_index, values.numel()).view(values.shape).double() + 0.5) / 2**16
    # A subnormal is first rounded to the float32 ulp of the smallest normal number.
    lift = (values.abs() < torch.finfo(fp8).smallest_normal).double() * torch.finfo(fp8).smallest_normal
    return rounded((widened(values.abs() + lift) - lift).copysign(values), fp8, noise)


def encoded(values: Tensor, scales: Tensor, fp8: torch.dtype) -> Tensor:
    return rounded(widened(values / scales), fp8).where(values.isfinite(), math.nan)


def _granule(values: Tensor) -> Tensor:
    """Returns the largest power of two that divides each value, and inf for zero."""
    integers = (torch.frexp(values).mantissa.abs() * 2.0**53).long().clamp(min=1)
    return (values.abs() / (integers // (integers & -integers))).where(values != 0, math.inf)


def _granule_of_terms(x: Tensor, weight: Tensor) -> Tensor:
    return _granule(x).amin(1, keepdim=True) * _granule(weight).amin(1)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)


def fp8_core_error(x: Operand, weight: Operand, run: int) -> Tensor:
    """Bounds the cores' error: they cut each term, and each 16 terms' sum, to 13 bits below the largest addend's top.

    That addend is at most the run's sum of magnitudes, where a subnormal counts as the smallest normal number. A run
    whose terms are all multiples of the last kept bit loses nothing.
    """
    error = torch.zeros(len(x.codes), len(weight.codes), dtype=torch.float64)
    for start in range(0, x.codes.shape[1], run):
        left, right = (_finite(operand.codes[:, start : start + run]) for operand in (x, weight))
        magnitudes = left.abs().clamp(min=x.smallest_normal) @ right.abs().clamp(min=weight.smallest_normal).T
        last_bit = _FP8_CORE_ULP * magnitudes
        cuts = left.shape[1] + math.ceil(left.shape[1] / 16)
        scales = _finite(x.scales[:, start, None] * weight.scales[:, start])
        error += cuts * last_bit * scales * (last_bit > _granule_of_terms(left, right))
    return error


def product(x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype, arithmetic: Arithmetic) -> Expected:
    left, right = x.codes * x.scales, weight.codes * weight.scales
    if arithmetic.rounds_operands:
        left, right = (operand.float().to(dtype).double() for operand in (left, right))
    if arithmetic.rounds_x_first:
        left = left.float().to(dtype).double()
    offset = right.new_zeros(len(right)) if bias is None else bias.double()
    unbiased = left @ right.T

    left, right = _finite(left), _finite(right)
    magnitudes = left.abs() @ right.abs().T + offset.abs()
    is_exact = _FLOAT32_ULP * magnitudes <= _granule_of_terms(left, right).minimum(_granule(offset))  # in any order
    error = (left.shape[1] + 8) * _FLOAT32_ULP * magnitudes * ~is_exact  # the eight cover scaling and the bias
    if arithmetic.fp8_run:
        error += fp8_core_error(x, weight, arithmetic.fp8_run)
    if arithmetic.rounds_x_first and weight.scales.diff().any():  # Some of those products round the scaled weight.
        error += left.abs() @ _finite(right.float().to(dtype).double() - right).abs().T

    def after_rounding(values: Tensor, error: Tensor) -> Tensor:
        info = torch.finfo(dtype)
        return error + info.eps / 2 * (_finite(values).abs() + error).clamp(min=info.smallest_normal)

    if arithmetic.may_round_before_bias and bias is not None:
        error = after_rounding(unbiased, error)
    return Expected("out", unbiased + offset, after_rounding(unbiased + offset, error))
