"""Describes a checkpoint's tensors without reading them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8 import ops
from float8.metadata import sizes
from float8.recipe import Recipe, block_of, granularity_of, grid_shape
from float8.tensor import Float8Tensor
from float8.tensor.base import UNCUT, Layout, wrap
from float8.tensor.dense_view import DenseView


@dataclass(frozen=True)
class Entry:
    """Describes one tensor. `read()` gives a Float8Tensor if there is a recipe, and else a plain tensor."""

    shape: tuple[int, ...]  # as the model sees it
    dtype: torch.dtype  # of an fp8 weight: the dtype that it appears to have
    read: Callable[[], Tensor]
    file: Path | str  # where it comes from, for error messages
    recipe: Recipe | None = None
    transposed: bool = False  # the model sees [..., in, out]
    columns: tuple[int, ...] = ()  # of a convolution's fp8 filters: all dimensions but the first
    padded_to: int = 1  # the file may have padded each dimension to a multiple of this

    @classmethod
    def of(cls, tensor: Tensor, source: Path | str) -> "Entry":
        if isinstance(tensor, Float8Tensor):
            whole = tensor.detach()._without_window()  # type: ignore[attr-defined]
            if tensor._layout.window != UNCUT:  # or a write to one slice of a fused weight would rescale the others
                input_scale = None if whole._input_scale is None else whole._input_scale.clone()
                whole = wrap(whole._qdata, whole._scale.clone(), input_scale, whole._layout)
            read = functools.partial(_with_valid_scales, whole, source)
            transposed, columns = whole._layout.transposed, tuple(whole._layout.columns)
            return cls(tuple(whole.shape), whole.dtype, read, source, whole.recipe, transposed, columns)
        if isinstance(tensor, DenseView):
            tensor = tensor.dequantize()
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach, source)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Gives the shape of an fp8 weight's data, which is [..., out, in]."""
        shape = swapped(self.shape) if self.transposed else self.shape
        return (shape[0], math.prod(self.columns)) if self.columns else shape

    def meta(self) -> Tensor:
        """Returns what `read()` would give, on the meta device."""
        data = torch.empty(self.stored_shape, dtype=(self.recipe or self).dtype, device="meta")
        if self.recipe is None:
            return data
        scale = data.new_empty(grid_shape(data.shape, block_of(self.recipe)), dtype=torch.float32)
        input_scale = scale.new_empty(*data.shape[:-2], 1, 1) if self.recipe.activations == "static" else None
        return wrap(data, scale, input_scale, Layout(self.recipe, self.dtype, self.transposed, columns=self.columns))

    def then(self, function: Callable[[Any], Tensor], **changes: Any) -> "Entry":
        """Returns the entry of `function(self.read())`. `changes` say how that differs from this one."""
        return dataclasses.replace(self, read=lambda: function(self.read()), **changes)

    def relabelled(self, recipe: Recipe) -> "Entry":
        """Returns the same data and scales, under a recipe that stores them the same way."""

        def relabel(w: Float8Tensor) -> Tensor:
            input_scale = w._input_scale if recipe.activations == "static" else None
            return wrap(w._qdata, w._scale, input_scale, w._layout._replace(recipe=recipe))

        return self.then(relabel, recipe=recipe)


class Layer(NamedTuple):
    name: str
    is_linear: bool  # or a stack of experts
    is_split_with_scales: bool = False  # transformers splits or joins all of the layer's keys alike


@dataclass
class Checkpoint:
    format: str
    entries: dict[str, Entry]  # under their state-dict names
    ties: dict[str, str] = field(default_factory=dict)  # a name in `entries` -> the name that holds its data
    config: dict[str, Any] | None = None  # config.json
    folder: Path | None = None  # where the config and the tokenizer's files lie
    records_transposition: bool = False  # or only the model knows which way round a weight multiplies
    metadata: dict[str, str] = field(default_factory=dict)  # of the safetensors headers, less the format's own
    quantization: dict[str, Any] = field(default_factory=dict)  # wherever the config has it
    origins: dict[str, str] = field(default_factory=dict)  # once it is rearranged: the key that each entry came from
    layers: dict[str, list[Layer]] = field(default_factory=dict)  # that transformers loads each weight into, if known

    @property
    def has_fp8(self) -> bool:
        return any(entry.recipe for entry in self.entries.values())

    def holder_of(self, name: str) -> str:
        """Returns the name that holds a tensor's data, which is its own unless it is tied."""
        return self.ties.get(name, name)

    def main_dtype(self) -> torch.dtype:
        """Returns the dtype of the fp8 weights, or else of most values. Libraries keep some small layers in float32."""
        counts: collections.Counter[torch.dtype] = collections.Counter()
        for entry in [entry for entry in self.entries.values() if entry.recipe] or self.entries.values():
            if entry.dtype.is_floating_point:
                counts[entry.dtype] += math.prod(entry.shape)
        return max(counts, key=counts.__getitem__, default=torch.float32)


def tensor_shape(value: Any) -> tuple[int, ...]:
    """Checks a shape from a file, since that of an empty tensor has no data to bound it."""
    shape = sizes(value, "its shape", least=0)
    if len(shape) > 64 or math.prod(filter(None, shape)) >= 2**48:
        raise ValueError("its shape is too large for any tensor")
    return shape


def swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


def _with_valid_scales(w: Float8Tensor, name: Path | str) -> Float8Tensor:
    """Returns the same values with scales that readers take. The sign of a negative one moves into the data."""
    if not w._scale.isfinite().all():
        raise ValueError(f"{name}: its scales hold NaN or inf, which no checkpoint can")
    if w._input_scale is not None and not (w._input_scale.isfinite() & (w._input_scale > 0)).all():
        raise ValueError(f"{name}: its input scale must be positive and finite")
    if (w._scale >= 0).all():
        return w
    signs = torch.ones_like(w._scale).copysign(w._scale)
    qdata = ops.dequantize(w._qdata, signs, *w._block, torch.float32).to(w._qdata.dtype)
    return wrap(qdata, w._scale.abs(), w._input_scale, w._layout)


def stored_the_other_way(w: Float8Tensor) -> Float8Tensor:
    """Returns the same values and fp8 bytes, with the other dimension as the outputs."""
    w = w._without_window()
    qdata, (rows, columns) = w._qdata.mT.contiguous(), w._block
    recipe = dataclasses.replace(w.recipe, granularity=granularity_of((columns, rows), qdata.shape))
    return wrap(qdata, w._scale.mT.contiguous(), w._input_scale, Layout(recipe, w.dtype, not w._layout.transposed))
