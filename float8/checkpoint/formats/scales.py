"""What all readers share: from fp8 data and scales in any stored form to a Float8Tensor."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint.lazy_tensors import Entry, swapped
from float8.model.metadata import CheckpointError, blame, dtype_name
from float8.recipe import DENSE_DTYPES, FORMATS, WHOLE, Block, Recipe, block_of, granularity_of, grid_shape
from float8.tensor.base import Layout, wrap

ROW: Block = (1, WHOLE)
TENSOR: Block = (WHOLE, WHOLE)
MX: Block = (1, 32)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def recipe_for(data: Entry, block: Block, activations: str, cap: float | None = None) -> Recipe:
    require_fp8(data)
    return Recipe(granularity_of(block, data.shape), activations, data.dtype, activation_cap=cap)


def require_fp8(data: Entry) -> None:
    if data.dtype not in FORMATS:
        kind = "uint8 (int8, or packed fp4 or int4)" if data.dtype == torch.uint8 else dtype_name(data.dtype)
        raise ValueError(f"its data is {kind}, and only e4m3fn, e5m2 and e4m3fnuz weights are read with a scale")
    if len(data.shape) < 2:
        raise ValueError(f"it has a scale, but its shape {list(data.shape)} is not a weight's")


def fits(shape: Sequence[int], scale_shape: tuple[int, ...], block: Block) -> bool:
    """Whether scales of this shape are a known spelling of the block's grid."""
    *experts, rows, columns = grid = grid_shape(shape, block)
    spellings = [grid, (*experts, rows, 1, columns, 1)]
    if block == ROW:
        spellings.append(grid[:-1])
    if rows == columns == 1:  # one for each expert, or one for all
        spellings += [grid[:-2], grid[:-1], *((1,) * ndim for ndim in range(len(grid) + 1))]
    return scale_shape in spellings


def evident_block(data: Entry, scale: Entry) -> Block:
    """For files that state no block size. Any other grid could stand for many."""
    require_fp8(data)
    for block in (TENSOR, ROW):
        if fits(data.shape, scale.shape, block):
            return block
    raise ValueError(
        f"its scale {list(scale.shape)} is neither one value nor one for each row of {list(data.shape)}, and a "
        "block size cannot be known, since no config.json beside it states one"
    )


def weight(
    name: str,
    data: Entry,
    scale: Entry,
    recipe: Recipe,
    dtype: torch.dtype,
    input_scale: Entry | None = None,
    transposed: bool = False,
) -> Entry:
    """An fp8 weight from `data` [..., out, in]. Shapes are checked now, and values when it is read."""
    require_fp8(data)
    if dtype not in DENSE_DTYPES or data.dtype != recipe.dtype:
        raise ValueError(f"{dtype_name(data.dtype)} data cannot be {recipe.dtype} that stands for {dtype}")
    grid, experts = grid_shape(data.shape, block_of(recipe)), data.shape[:-2]
    if not fits(data.shape, scale.shape, block_of(recipe)):
        raise ValueError(
            f"its scale has shape {list(scale.shape)}, but {list(data.shape)} with granularity "
            f"{recipe.granularity!r} needs {list(grid)}"
        )
    if input_scale is None and recipe.activations == "static":
        raise ValueError("its activations are static, but its input scale is missing")
    if input_scale is not None and recipe.activations != "static":
        raise ValueError("its input scale is unclaimed, since its activations are not said to be static")
    if input_scale is not None and math.prod(input_scale.shape) not in (1, math.prod(experts)):
        raise ValueError(f"its input scale has shape {list(input_scale.shape)}, not one value")
    for part in filter(None, (scale, input_scale)):
        if part.dtype not in (torch.float32, torch.bfloat16, torch.float16, *_EXPONENTS):
            raise ValueError(f"a scale cannot be {dtype_name(part.dtype)}")

    def read() -> Tensor:
        with blame(data.file, name):
            qdata = data.read().contiguous()
        scales = _values(name, scale, grid, "scale")
        inputs = None if input_scale is None else _values(name, input_scale, (*experts, 1, 1), "input scale")
        return wrap(qdata, scales, inputs, Layout(recipe, dtype, transposed))

    return Entry(swapped(data.shape) if transposed else data.shape, dtype, read, data.file, recipe, transposed)


def filters(
    name: str, data: Entry, scale: Entry, recipe: Recipe, dtype: torch.dtype, input_scale: Entry | None
) -> Entry:
    """A convolution's weight, whose scales are those of the matrix [out, in * kernel]."""
    columns = data.shape[1:]
    matrix = weight(name, as_matrix(data), scale, recipe, dtype, input_scale)
    return matrix.then(lambda w: w._with(columns=columns), shape=data.shape, columns=columns)


def as_matrix(data: Entry) -> Entry:
    return reshaped(data, (data.shape[0], math.prod(data.shape[1:])))


def weight_or_filters(name: str, data: Entry, scale: Entry, recipe: Recipe, *rest: Any) -> Entry:
    """Other tools give a convolution one scale, and stack experts in three dimensions."""
    if len(data.shape) > 3 and math.prod(scale.shape) == 1 and block_of(recipe) == TENSOR:
        return filters(name, data, reshaped(scale, ()), recipe, *rest)
    return weight(name, data, scale, recipe, *rest)


def _values(name: str, scale: Entry, grid: tuple[int, ...], what: str) -> Tensor:
    values = scale.read()
    values = (values.view(torch.float8_e8m0fnu) if values.dtype in _EXPONENTS else values).float()
    # Some writers give a block of zeros the scale 0, which is right. Activations are divided by theirs.
    valid = values.isfinite() & (values >= 0 if what == "scale" else values > 0)
    if not valid.all():
        message = f"its {what} holds {values[~valid][0].item()}, and must be positive and finite"
        raise CheckpointError(message, scale.file, name)
    return (values.reshape(()).expand(grid) if values.numel() == 1 else values.reshape(grid)).contiguous()


def ones(like: Entry) -> Entry:
    return Entry((), torch.float32, lambda: torch.ones((), dtype=torch.float32, device="cpu"), like.file)


def flipped(entry: Entry) -> Entry:
    if len(entry.shape) < 2:
        raise ValueError(f"expected matrices, not shape {list(entry.shape)}")
    return entry.then(lambda tensor: tensor.mT, shape=swapped(entry.shape))


def reshaped(entry: Entry, shape: tuple[int, ...]) -> Entry:
    """Leaves an entry of another size as it is, for `weight` to refuse."""
    if math.prod(shape) != math.prod(entry.shape):
        return entry
    return entry.then(lambda tensor: tensor.reshape(shape), shape=shape)


def unswizzled(scale: Entry, data: Entry, block: Block) -> Entry:
    """Undoes the order that Blackwell's tensor cores want: tiles of 128 x 4 scales, each stored as 32 x 4 x 4."""
    require_fp8(data)
    *experts, rows, columns = grid = grid_shape(data.shape, block)
    down, across = -(-rows // 128), -(-columns // 4)
    if scale.dtype not in _EXPONENTS or math.prod(scale.shape) != math.prod(experts) * down * across * 512:
        raise ValueError(
            f"its swizzled scale is {list(scale.shape)} of {dtype_name(scale.dtype)}, but {list(data.shape)} needs "
            f"{[*experts, down * 128, across * 4]} exponents"
        )

    def reorder(tensor: Tensor) -> Tensor:
        tiles = tensor.view(torch.uint8).reshape(*experts, down, across, 32, 4, 4)
        return tiles.transpose(-4, -2).reshape(*experts, down * 128, across * 4)[..., :rows, :columns]

    return dataclasses.replace(scale.then(reorder), shape=grid, dtype=torch.uint8)


def as_e4m3(recipe: Recipe, **changes: Any) -> Recipe:
    return dataclasses.replace(recipe, dtype=torch.float8_e4m3fn, activation_cap=None, **changes)
