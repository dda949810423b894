"""A step of AdamW whose state is 24 bits for each value. It is in place, and takes a few rows at a time.

| Bits    | Hold                                                                                                  |
| 23 - 13 | The second moment: float32's exponent and three bits of its mantissa                                  |
| 12 - 6  | The first moment: a sign and e4m2, in units of the power of two at or under the second moment's root |
| 5 - 0   | The remainder: six more bits of the weight's mantissa, of which the weight is the nearest value       |

So the moments need no scales, and any piece of the state stands alone. All three are rounded stochastically, since a
step changes the second moment and the remainder by far less than their last bits. The step itself uses the moments
before they are rounded, and so the three roundings can share one random number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from float8.recipe import FORMATS, Block
from float8.reference.casts import block_amax, decode, refitted_scale, row_chunks, scales_of_rows
from float8.reference.stochastic import random_bits

STATE_BYTES = 3
REMAINDER_BITS = 6
_HALF_GAP = 2 ** (REMAINDER_BITS - 1)  # the remainder of a value that the weight holds exactly
# The most that the first moment may be over the second one's root. Its format holds that with room for rounding.
# A bound from the betas would be tighter, but would cut steps short after a scheduler has changed them.
LARGEST_RATIO = 128.0


class Coefficients(NamedTuple):
    """The numbers of one step. A call has them in one float32 tensor, so that the host need not know them."""

    is_taken: Tensor  # 0 makes the step store nothing. Otherwise the gradient and its squares must be finite
    beta1: Tensor
    gradient_share: Tensor  # 1 - beta1, which is negated to maximize
    beta2: Tensor
    square_share: Tensor  # 1 - beta2
    eps: Tensor  # this and the next include the bias corrections
    step_size: Tensor
    decay: Tensor  # lr * weight_decay


class Minifloat(NamedTuple):
    """A format of magnitudes, whose codes count them upward from zero."""

    mantissa_bits: int
    exponent_bias: int
    largest_code: int

    def widen(self, codes: Tensor) -> Tensor:
        bits = codes << (23 - self.mantissa_bits)
        if self.exponent_bias == 127:
            return bits.view(torch.float32)
        # A subnormal code comes out with a leading one that it does not have. For those the second form is smaller.
        values = bits.add_((127 - self.exponent_bias) << 23).view(torch.float32)
        return torch.minimum(values, (2 * values).sub_(2.0 ** (1 - self.exponent_bias)))

    def round(self, magnitudes: Tensor, random: Tensor) -> Tensor:
        """Rounds stochastically by 16 random bits, and saturates."""
        bits = magnitudes.view(torch.int32)
        if self.exponent_bias != 127:
            # Adding the smallest normal number turns a subnormal's fraction of it into mantissa bits.
            smallest_normal, its_bits = 2.0 ** (1 - self.exponent_bias), (128 - self.exponent_bias) << 23
            fraction = magnitudes.clamp(max=smallest_normal).add_(smallest_normal).view(torch.int32).sub_(its_bits)
            bits = bits.clamp(min=its_bits).sub_(its_bits).add_(fraction)
        dropped, centred = 23 - self.mantissa_bits, (2 * random).add_(1)
        noise = centred << (dropped - 17) if dropped >= 17 else centred >> (17 - dropped)
        return (noise.add_(bits) >> dropped).clamp_(max=self.largest_code)

    def with_remainder(self) -> "Minifloat":
        largest_code = (self.largest_code << REMAINDER_BITS) + _HALF_GAP - 1
        return Minifloat(self.mantissa_bits + REMAINDER_BITS, self.exponent_bias, largest_code)


_SECOND_MOMENT, _FIRST_MOMENT = Minifloat(3, 127, 0x7F7), Minifloat(2, 7, 0x3F)
_WEIGHT_FORMATS = {
    torch.float8_e4m3fn: Minifloat(3, 7, 0x7E),
    torch.float8_e5m2: Minifloat(2, 15, 0x7B),
    torch.float8_e4m3fnuz: Minifloat(3, 8, 0x7F),
    torch.bfloat16: Minifloat(7, 127, 0x7F7F),
    torch.float16: Minifloat(10, 15, 0x7BFF),
}
WEIGHT_DTYPES = (*_WEIGHT_FORMATS, torch.float32)  # the last needs no remainder


def step(
    weight: Tensor,
    scale: Tensor | None,
    block: Block,
    grad: Tensor,
    state: Sequence[Tensor],
    coefficients: Tensor,
    seed: Tensor,
) -> tuple[Tensor | None, ...]:
    """Updates the weight, its scales and its state, and returns them. All tensors are contiguous.

    Args:
        weight: fp8 data [..., N, K], or a dense tensor of any shape, which has no scale. NaN and inf in it stay.
        state: three tensors of uint8 in the weight's shape, the lowest byte first.
    """
    numbers = Coefficients(*coefficients.unbind())
    if weight.numel():
        shape = (1, -1, 1) if scale is None else (-1, *weight.shape[-2:])
        for index, matrices in enumerate(zip(*(each.view(shape) for each in (weight, grad, *state)), strict=True)):
            own_scale = None if scale is None else scale.view(-1, *scale.shape[-2:])[index]
            _step_matrix(matrices, own_scale, block, numbers, seed, index * matrices[0].numel())
    return weight, scale, *state


def _step_matrix(
    matrices: Sequence[Tensor], scale: Tensor | None, block: Block, numbers: Coefficients, seed: Tensor, start: int
) -> None:
    weight, grad, *state = matrices
    columns, is_taken = weight.shape[1], numbers.is_taken != 0
    if scale is not None:
        new_scale = scale_with_room(weight, scale, block, numbers.step_size)
        shrinkages, step_sizes = scale / new_scale, numbers.step_size / new_scale
        scale.copy_(new_scale.where(is_taken, scale))
    for rows in row_chunks(weight):
        old = weight[rows]
        random = random_bits(seed, start + rows.start * columns, old.numel()).view(old.shape)
        low, middle, high = (plane[rows].int() for plane in state)
        words = low | middle << 8 | high << 16
        ratio, moments = _step_moments(words >> REMAINDER_BITS, grad[rows].float(), numbers, random)

        values = _with_remainder(old, words & (2**REMAINDER_BITS - 1))
        if scale is None:
            ratio *= numbers.step_size
        else:  # the values stay in units of the scale, so that those which do not move are not rounded either
            values *= scales_of_rows(shrinkages, block, rows, columns)
            ratio *= scales_of_rows(step_sizes, block, rows, columns)
        new, remainder = _split(values - ratio.add_(values * numbers.decay), weight.dtype, random)

        is_finite = (old if scale is None else decode(old)).isfinite()
        _bits_of(old).copy_(new.where(is_finite & is_taken, _bits_of(old)))
        words = (moments << REMAINDER_BITS | remainder * is_finite).where(is_taken, words)
        for index, plane in enumerate(state):
            plane[rows] = words >> 8 * index & 0xFF


def scale_with_room(qdata: Tensor, scale: Tensor, block: Block, step_size: Tensor) -> Tensor:
    """Doubles each scale until its block has room for the longest possible step, which rounds nothing again.

    Unlike the step that is really taken, that is known from the weight alone. The room is cheap: where it decides the
    scale, e4m3's smallest gap is still hundreds of times shorter than `step_size`.
    """
    amax = block_amax(qdata, block, lambda rows: decode(qdata[rows]).nan_to_num_(0.0, 0.0, 0.0))
    size, reach = scale.abs(), step_size.abs() * LARGEST_RATIO
    return torch.maximum(size, refitted_scale(size, amax * size + reach, qdata.dtype)).copysign_(scale)


def _step_moments(codes: Tensor, grad: Tensor, numbers: Coefficients, random: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the first moment over the second one's root, and the new codes of both."""
    second_code = codes >> 7
    first = _FIRST_MOMENT.widen(codes & 0x3F).copysign_((codes << 25).view(torch.float32))
    first.mul_(_power_of_two(_root_exponent(second_code))).mul_(numbers.beta1).add_(grad * numbers.gradient_share)
    second = _SECOND_MOMENT.widen(second_code).mul_(numbers.beta2).add_((grad * grad).mul_(numbers.square_share))
    second.clamp_(min=torch.finfo(torch.float32).smallest_normal)  # squares that underflow must not leave a zero

    root = second.double().sqrt_().float() if second.is_cpu else second.sqrt()  # a CPU's own may be an ulp off
    ratio = (first / root.add_(numbers.eps)).clamp_(-LARGEST_RATIO, LARGEST_RATIO)

    second_code = _SECOND_MOMENT.round(second, random)
    first_code = _FIRST_MOMENT.round(first.abs().mul_(_power_of_two(-_root_exponent(second_code))), random)
    return ratio, second_code << 7 | (first < 0).int() << 6 | first_code


def _root_exponent(second_code: Tensor) -> Tensor:
    return (second_code >> _SECOND_MOMENT.mantissa_bits).sub_(127) >> 1


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 127) << 23).view(torch.float32)


def _bits_of(weight: Tensor) -> Tensor:
    return weight.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[weight.itemsize])


def _with_remainder(weight: Tensor, remainder: Tensor) -> Tensor:
    """Returns float32 values without their scales. The remainder counts toward +inf, whatever the weight's sign."""
    if weight.dtype == torch.float32:
        return weight
    bits = _bits_of(weight).int()
    signed_code = (bits & (2 ** (8 * weight.itemsize - 1) - 1)).mul_(bits >> 31 | 1)
    position = (signed_code << REMAINDER_BITS).add_(remainder).sub_(_HALF_GAP)
    return _WEIGHT_FORMATS[weight.dtype].with_remainder().widen(position.abs()).copysign_(position)


def _split(values: Tensor, dtype: torch.dtype, random: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the bits of the weight, whose zero is positive, and its remainder."""
    if dtype == torch.float32:
        return _bits_of(values), torch.zeros_like(random)
    position = _WEIGHT_FORMATS[dtype].with_remainder().round(values.abs(), random)
    position.mul_(_bits_of(values) >> 31 | 1).add_(_HALF_GAP)
    signed_code = position >> REMAINDER_BITS
    bits = signed_code.abs() | signed_code >> 31 << (8 * dtype.itemsize - 1)
    return bits.to(torch.int8 if dtype in FORMATS else torch.int16), position & (2**REMAINDER_BITS - 1)
