"""MXFP8, whose scales are powers of two for groups of 32, in the form in which Blackwell's libraries take it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from float8 import reference
from float8.kernels.specs import TensorOrSpec
from float8.recipe import Block

MX: Block = (1, 32)
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


class Conversion(NamedTuple):
    """The call that makes a product's operands ready for such a library."""

    x: TensorOrSpec  # [m, k], in whole groups
    scale: TensorOrSpec  # the weight's, [n, k / 32]

    def sample(self) -> "Conversion":
        return Conversion(self.x.sample(), self.scale.sample())


class Converted(NamedTuple):
    codes: Tensor  # of x
    x_scale: Tensor  # float32 [m, k / 32]
    x_exponents: Tensor  # swizzled, with four in each int32
    exponents: Tensor  # the weight's, in the same form
    marks: Tensor  # int32 [n]: 1 for each weight row whose scales those exponents do not give


def exponents(scale: Tensor) -> Tensor:
    """Returns the bytes of e8m0, from float32 powers of two."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def _is_power_of_two(scale: Tensor) -> Tensor:
    return exponents(scale).view(E8M0).float() == scale


def are_powers_of_two(scale: Tensor) -> bool:
    return bool(_is_power_of_two(scale).all())


def swizzled(grid: Tensor) -> Tensor:
    """Orders exponents as the tensor cores want them: in tiles of 128 x 4, each stored as 32 x 4 x 4."""
    padded = F.pad(grid, (0, -grid.shape[1] % 4, 0, -grid.shape[0] % 128))
    return padded.reshape(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).reshape(padded.shape)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales for a matrix. Scales are rounded up, so that no value saturates."""
    groups = x.unflatten(1, (-1, MX[1]))
    amax = torch.linalg.vector_norm(groups, torch.inf, dim=2).float()
    bits = reference.scale_for(amax, E4M3).view(torch.int32).clamp(max=0x7F800000)
    scale = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)  # NaN becomes inf, whose exponent is e8m0's NaN
    return (groups / scale[..., None]).to(E4M3).flatten(1), scale


def convert(x: Tensor, scale: Tensor) -> Converted:
    codes, x_scale = quantize(x)
    x_words, words = (swizzled(exponents(each)).contiguous().view(torch.int32) for each in (x_scale, scale))
    return Converted(codes, x_scale, x_words, words, (~_is_power_of_two(scale)).any(1).int())
