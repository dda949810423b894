"""Makes entries that are quantized, or rounded again, as they are read."""

import dataclasses
import functools

import torch
from torch import Tensor

from float8 import reference
from float8.checkpoint.formats.base import Writer
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import blame, dtype_name
from float8.recipe import WHOLE, Block, Recipe, activation_dtype, block_of, format_of
from float8.tensor import Float8Tensor, quantize
from float8.tensor.base import wrap


def quantized(name: str, entry: Entry, recipe: Recipe, transposed: bool) -> Entry:
    def convert(dense: Tensor) -> Tensor:
        with blame(entry.file, name):
            return quantize(dense.mT if transposed else dense, recipe)._with(transposed=transposed)

    return entry.then(convert, recipe=recipe, transposed=transposed)


def dequantized(entry: Entry) -> Entry:
    return entry.then(Float8Tensor.dequantize, recipe=None, transposed=False, columns=())


def storable_entry(name: str, entry: Entry, writer: Writer, format: str, requantize: bool) -> Entry:
    """Returns the entry as the format can hold it. Without `requantize`, any change of its values is an error."""
    if (recipe := entry.recipe) is None:
        return entry
    obstacle, nearest = writer.obstacle(name, entry), writer.nearest(recipe)
    if obstacle is None and nearest == recipe:
        return entry
    if obstacle is None and _only_splits_blocks(recipe, nearest):
        return entry.then(lambda w: _with_finer_blocks(w, nearest), recipe=nearest)
    if not requantize:
        problem, remedy = (obstacle, "store it densely") if obstacle else differences(recipe, nearest)
        raise ValueError(
            f"{name}: the {format} format cannot hold {problem}. Pass requantize=True (--requantize) to {remedy}"
        )
    if obstacle:
        return dequantized(entry)
    if (block_of(nearest), nearest.dtype) == (block_of(recipe), recipe.dtype):
        return entry.relabelled(nearest)

    def convert(w: Float8Tensor) -> Tensor:
        with blame(entry.file, name):
            return _rounded_again(w, nearest)

    return entry.then(convert, recipe=nearest)


def _only_splits_blocks(recipe: Recipe, nearest: Recipe) -> bool:
    pairs = zip(block_of(recipe), block_of(nearest), strict=True)
    divides = all(WHOLE not in (old, new) and old % new == 0 for old, new in pairs)
    return divides and dataclasses.replace(recipe, granularity=nearest.granularity) == nearest


def _with_finer_blocks(w: Float8Tensor, recipe: Recipe) -> Float8Tensor:
    """Splits the weight's blocks by repeating its scales, so no value changes."""
    return wrap(w._qdata, w._regridded(block_of(recipe)), w._input_scale, w._layout._replace(recipe=recipe))


def differences(recipe: Recipe, nearest: Recipe) -> tuple[str, str]:
    """Spells the fields of a recipe that a format cannot hold, and the advice to use those of the nearest one."""
    names = [f.name for f in dataclasses.fields(Recipe) if getattr(recipe, f.name) != getattr(nearest, f.name)]

    def spell(recipe: Recipe) -> str:
        values = (dtype_name(recipe.dtype) if name == "dtype" else repr(getattr(recipe, name)) for name in names)
        return ", ".join(f"{name}={value}" for name, value in zip(names, values, strict=True))

    return spell(recipe), f"use {spell(nearest)}"


def _rounded_again(w: Float8Tensor, recipe: Recipe) -> Float8Tensor:
    qdata, scale = _encoded_again(w._qdata, w._scale, w._block, recipe)
    if not scale.isfinite().all():
        raise ValueError("it holds NaN or inf, so it cannot be quantized again")
    input_scale = w.input_scale if recipe.activations == "static" else None
    if input_scale is not None:  # keeps the range that it covers
        before, after = (format_of(activation_dtype(each.dtype)).largest for each in (w.recipe, recipe))
        input_scale = input_scale * (before / after)
    return Float8Tensor(qdata, scale, recipe, w.dtype, input_scale)._with(transposed=w._layout.transposed)


def _encoded_again(qdata: Tensor, old_scale: Tensor, old_block: Block, recipe: Recipe) -> tuple[Tensor, ...]:
    """Encodes a few rows at a time, since the whole weight in float32 would take four times its size."""
    if qdata.ndim > 2:
        experts = [_encoded_again(data, scale, old_block, recipe) for data, scale in zip(qdata, old_scale, strict=True)]
        return tuple(map(torch.stack, zip(*experts, strict=True)))
    read_rows = functools.partial(reference.dequantize_rows, qdata, old_scale, old_block, dtype=torch.float32)
    scale = reference.scale_for(reference.block_amax(qdata, block_of(recipe), read_rows), recipe.dtype)
    return reference.encode(qdata, scale, block_of(recipe), recipe.dtype, read_rows=read_rows), scale
