"""Input scales for static activations, from the inputs that each weight meets in sample batches."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from float8 import reference
from float8.accuracy.observer import observing
from float8.accuracy.running import call, check_batches, evaluating
from float8.model.selection import Filter, select_weights
from float8.offload.weight_store import WeightStore
from float8.recipe import Recipe, activation_dtype
from float8.tensor.quantization import check_options


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    recipe: Recipe = Recipe(activations="static"),  # noqa: B008
    filter_fn: Filter | None = None,
) -> dict[str, Tensor]:
    """Runs the dense model, and returns the `input_scales` for `quantize_` with the same recipe and filter.

    Each scale just covers the largest input that its weight met. Stacked experts share one. The model is unchanged.

    Args:
        batches: each is a dict of keyword arguments for the model, a tuple or list of arguments, or its one argument.
            The model runs on a copy of it.
    """
    check_options(recipe, "nearest", None)
    check_batches(batches)
    store = WeightStore(model)
    weights = select_weights(model, recipe, filter_fn, ties=store.ties())
    chosen = [weight for weight in weights if not weight.skipped]
    ranges = InputRanges()
    with evaluating(model):
        for batch in batches:
            with observing(chosen, store, ranges.record):
                call(model, batch)
    ranges.check(needed=[weight.name for weight in chosen])
    return {weight.name: ranges.input_scale(weight.name, recipe).cpu() for weight in chosen}


class InputRanges:
    """Tracks the largest magnitude that each weight has met."""

    def __init__(self) -> None:
        self._amax: dict[str, Tensor] = {}

    def record(self, name: str, expert: int | None, rows: Tensor) -> None:
        amax = rows.abs().amax().float()
        self._amax[name] = torch.maximum(self._amax.get(name, amax), amax)

    def check(self, needed: Iterable[str]) -> None:
        if unused := [name for name in needed if name not in self._amax]:
            raise ValueError(
                f"no input reached {', '.join(unused)}, so static activations have no scale; "
                "add batches that do, or leave them out"
            )
        if broken := [name for name, amax in self._amax.items() if not amax.isfinite()]:
            raise ValueError(f"NaN or inf in the input of {broken[0]}, so no scale covers it")

    def input_scale(self, name: str, recipe: Recipe) -> Tensor:
        return reference.scale_for(self._amax[name], activation_dtype(recipe.dtype))
