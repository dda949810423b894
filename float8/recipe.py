"""What a quantized weight is: its fp8 format, its grid of scales, and how activations meet it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Fp8Format(NamedTuple):
    name: str
    mantissa_bits: int
    exponent_bias: int
    largest: float
    nan_code: int


FORMATS = {
    torch.float8_e4m3fn: Fp8Format("e4m3fn", 3, 7, 448.0, 0x7F),
    torch.float8_e5m2: Fp8Format("e5m2", 2, 15, 57344.0, 0x7F),
    torch.float8_e4m3fnuz: Fp8Format("e4m3fnuz", 3, 8, 240.0, 0x80),
}
DENSE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
ACTIVATION_MODES = ("auto", "dynamic", "static", "none")

# The rows and columns that share a scale. WHOLE spans a dimension, whatever its size.
Block = tuple[int, int]
WHOLE = 0
_NAMED_BLOCKS: dict[str, Block] = {"row": (1, WHOLE), "tensor": (WHOLE, WHOLE), "block": (128, 128)}


class Quantized(NamedTuple):
    """fp8 data [..., rows, columns], and a grid of scales that each multiply one block of it."""

    qdata: torch.Tensor
    scale: torch.Tensor
    block: Block


@dataclass(frozen=True)
class Recipe:
    """How a weight is stored, and how it multiplies.

    Args:
        granularity: what shares a scale: "row", "tensor", "block" (128 x 128) or (rows, columns).
        activations: "auto" quantizes them only where that is faster, "dynamic" always, "static" always and with a
            stored scale, "none" never.
        dtype: torch.float8_e4m3fn, torch.float8_e5m2 or torch.float8_e4m3fnuz.
        fast_accumulation: lets fp8 tensor cores keep their short sums, which is faster and less accurate.
        activation_cap: activations beyond this magnitude are clipped to it whenever their scale is dynamic.
    """

    granularity: str | tuple[int, int] = "row"
    activations: str = "auto"
    dtype: torch.dtype = torch.float8_e4m3fn
    fast_accumulation: bool = False
    activation_cap: float | None = None

    def __post_init__(self) -> None:
        if _is_block(self.granularity):
            object.__setattr__(self, "granularity", tuple(self.granularity))
        elif not (isinstance(self.granularity, str) and self.granularity in _NAMED_BLOCKS):
            raise ValueError(
                f"granularity must be 'row', 'tensor', 'block' or two positive integers, not {self.granularity!r}"
            )
        if self.activations not in ACTIVATION_MODES:
            raise ValueError(f"activations must be one of {ACTIVATION_MODES}, not {self.activations!r}")
        format_of(self.dtype)
        if not isinstance(self.fast_accumulation, bool):
            raise ValueError(f"fast_accumulation must be True or False, not {self.fast_accumulation!r}")
        cap = self.activation_cap
        if cap is not None and not (isinstance(cap, int | float) and 0 < cap < math.inf):
            raise ValueError(f"activation_cap must be a positive, finite number or None, not {cap!r}")


def _is_block(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(type(n) is int and n > 0 for n in value)


def format_of(dtype: torch.dtype) -> Fp8Format:
    if dtype not in FORMATS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, FORMATS))}, not {dtype!r}")
    return FORMATS[dtype]


def block_of(recipe: Recipe) -> Block:
    granularity = recipe.granularity
    return _NAMED_BLOCKS[granularity] if isinstance(granularity, str) else granularity


def granularity_of(block: Block, shape: Sequence[int]) -> str | tuple[int, int]:
    """Returns how a Recipe spells `block` for a weight of this shape."""
    for name, named_block in _NAMED_BLOCKS.items():
        if block == named_block:
            return name
    return block[0] or max(shape[-2], 1), block[1] or max(shape[-1], 1)


def count_blocks(size: int, block_size: int) -> int:
    return 1 if block_size == WHOLE else (size + block_size - 1) // block_size


def grid_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """Returns the shape of the scales of a weight [..., N, K]."""
    return *shape[:-2], count_blocks(shape[-2], block[0]), count_blocks(shape[-1], block[1])


def activation_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    # Activations need mantissa more than range, and tensor cores refuse e5m2 x e5m2.
    return torch.float8_e4m3fn if weight_dtype == torch.float8_e5m2 else weight_dtype
