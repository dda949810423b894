"""The operand of a product: a weight, or activations once they are fp8."""

from typing import NamedTuple

from torch import Tensor

from float8.recipe import Block


class Quantized(NamedTuple):
    """fp8 data [..., rows, columns], and a grid of scales that each multiply one block of it."""

    qdata: Tensor
    scale: Tensor
    block: Block
