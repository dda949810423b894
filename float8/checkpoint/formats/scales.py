"""What all readers share: from fp8 data and scales in any stored form to a Float8Tensor."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.checkpoint.lazy_tensors import Entry, swapped
from float8.kernels.gemm import mxfp8
from float8.metadata import CheckpointError, blame, dtype_name
from float8.recipe import DENSE_DTYPES, FORMATS, WHOLE, Block, Recipe, block_of, granularity_of, grid_shape
from float8.tensor.base import Layout, wrap

ROW: Block = (1, WHOLE)
TENSOR: Block = (WHOLE, WHOLE)
MX = mxfp8.MX
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def require_fp8(data: Entry) -> None:
    if data.dtype not in FORMATS:
        kind = "uint8 (int8, or packed fp4 or int4)" if data.dtype == torch.uint8 else dtype_name(data.dtype)
        raise ValueError(f"its data is {kind}, and only e4m3fn, e5m2 and e4m3fnuz weights are read with a scale")
    if len(data.shape) < 2:
        raise ValueError(f"it has a scale, but its shape {list(data.shape)} is not a weight's")


def fits(shape: Sequence[int], scale_shape: tuple[int, ...], block: Block) -> bool:
    """Tells whether scales of this shape are a known spelling of the block's grid."""
    *experts, rows, columns = grid = grid_shape(shape, block)
    spellings = [grid, (*experts, rows, 1, columns, 1)]
    if block == ROW:
        spellings.append(grid[:-1])
    if rows == columns == 1:  # one for each expert, or one for all
        spellings += [grid[:-2], grid[:-1], *((1,) * ndim for ndim in range(len(grid) + 1))]
    return scale_shape in spellings


def _evident_block(shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> Block:
    """Finds the block of a file that states none. Only one scale in all, or one for each row, leaves no doubt."""
    for block in (TENSOR, ROW):
        if fits(shape, scale_shape, block):
            return block
    raise ValueError(
        f"its scale {list(scale_shape)} is neither one value nor one for each row of {list(shape)}, and a "
        "block size cannot be known, since no config.json beside it states one"
    )


class Scheme(NamedTuple):
    """Holds what servers know of a recipe."""

    block: Block
    activations: str


def scheme_of(entry: Entry) -> Scheme | None:
    if entry.recipe is None:
        return None
    return Scheme(block_of(entry.recipe), entry.recipe.activations.replace("auto", "dynamic"))


class Parts(NamedTuple):
    """Holds what a file stores for one fp8 weight."""

    name: str
    data: Entry  # [..., out, in]
    scale: Entry | None
    input_scale: Entry | None
    dtype: torch.dtype  # that the weight stands for

    def required_scale(self) -> Entry:
        if self.scale is None:
            raise ValueError("it is fp8, but its scale is missing")
        return self.scale

    def weight(self, block: Any, activations: str, cap: float | None = None, transposed: bool = False) -> Entry:
        """Makes an entry from another tool's settings. A block of None is told from the scale's shape."""
        scale, shape = self.required_scale(), self.data.shape
        require_fp8(self.data)
        block = block or _evident_block(shape, scale.shape)
        recipe = Recipe(granularity_of(block, shape), activations, self.data.dtype, activation_cap=cap)
        # Other tools give a convolution one scale, and stack experts in three dimensions.
        if len(shape) > 3 and math.prod(scale.shape) == 1 and block == TENSOR:
            return self._replace(scale=reshaped(scale, ())).filters(recipe)
        return self.matrices(recipe, transposed)

    def filters(self, recipe: Recipe) -> Entry:
        """Makes the entry of a convolution's weight, whose scales are those of the matrix [out, in * kernel]."""
        rows, columns = self.data.shape[0], self.data.shape[1:]
        matrix = self._replace(data=reshaped(self.data, (rows, math.prod(columns)))).matrices(recipe)
        return matrix.then(lambda w: w._with(columns=columns), shape=self.data.shape, columns=columns)

    def matrices(self, recipe: Recipe, transposed: bool = False) -> Entry:
        """Makes the entry of a matrix or a stack of them. Shapes are checked now, and values when it is read."""
        name, data, _, input_scale, dtype = self
        scale = self.required_scale()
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


def _values(name: str, scale: Entry, grid: tuple[int, ...], what: str) -> Tensor:
    values = scale.read()
    values = (values.view(torch.float8_e8m0fnu) if values.dtype in _EXPONENTS else values).float()
    # Some writers give a block of zeros the scale 0, which is right. Activations are divided by theirs.
    valid = values.isfinite() & (values >= 0 if what == "scale" else values > 0)
    if not valid.all():
        message = f"its {what} holds {values[~valid][0].item()}, and must be positive and finite"
        raise CheckpointError(message, scale.file, name)
    return (values.reshape(()).expand(grid) if values.numel() == 1 else values.reshape(grid)).contiguous()


def flipped(entry: Entry) -> Entry:
    if len(entry.shape) < 2:
        raise ValueError(f"expected matrices, not shape {list(entry.shape)}")
    return entry.then(lambda tensor: tensor.mT, shape=swapped(entry.shape))


def reshaped(entry: Entry, shape: tuple[int, ...]) -> Entry:
    """Leaves an entry of another size as it is, for `Parts` to refuse."""
    if math.prod(shape) != math.prod(entry.shape):
        return entry
    return entry.then(lambda tensor: tensor.reshape(shape), shape=shape)


def unswizzled(scale: Entry, data: Entry, block: Block) -> Entry:
    """Undoes `mxfp8.swizzled`."""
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


def is_mxfp8(entry: Entry) -> bool:
    w: Any = entry.read()
    return w.recipe.dtype == torch.float8_e4m3fn and mxfp8.are_powers_of_two(w.scale)
