"""Input scales for static activations, from the inputs that each weight meets in sample batches."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from float8 import reference
from float8._torch import TorchDispatchMode, tree_leaves
from float8.model.selection import Filter, select_weights
from float8.recipe import Recipe, activation_dtype
from float8.tensor.quantization import check_options

aten = torch.ops.aten

# The position of each product's first operand.
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.baddbmm: 1, aten.addmv: 1}
_COPIES = {aten._to_copy, aten.clone, aten.index, aten.index_select, aten._unsafe_view}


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
    """
    check_options(recipe, "nearest", None)
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("calibrate takes several batches; put a single one in a list")
    chosen = [weight.owners[0] for weight in select_weights(model, recipe, filter_fn) if not weight.skipped]
    observer = _Observer({owner.name: owner.parameter for owner in chosen})
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        torch.clear_autocast_cache()  # the observer has to see a weight's copy being made
        for batch in batches:
            args = batch if isinstance(batch, tuple | list) else () if isinstance(batch, Mapping) else (batch,)
            # Any function mode keeps torch's attention layers off their fused path, which hides its products.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), BaseTorchFunctionMode(), observer:
                model(*args, **(batch if isinstance(batch, Mapping) else {}))
    finally:
        for module, training in modes.items():
            module.training = training

    if unused := [owner.name for owner in chosen if owner.name not in observer.amax]:
        raise ValueError(f"no input reached {', '.join(unused)}; add batches that do, or leave them out with filter_fn")
    if broken := [name for name, amax in observer.amax.items() if not amax.isfinite()]:
        raise ValueError(f"NaN or inf in the input of {broken[0]}, so no scale covers it")
    dtype = activation_dtype(recipe.dtype)
    return {owner.name: reference.scale_for(observer.amax[owner.name].cpu(), dtype) for owner in chosen}


class _Observer(TorchDispatchMode):
    """Watches products rather than modules: attention and experts use weights without calling a module of theirs."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.amax: dict[str, Tensor] = {}
        self._names: Any = WeakIdKeyDictionary()  # of the weights, and of their views and copies
        for name, weight in weights.items():
            self._names[weight] = name

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with self:  # composite ops arrive whole in inference mode
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = op(*args, **kwargs)
        if (first := _PRODUCTS.get(op.overloadpacket)) is not None:
            left, right = args[first : first + 2]
            if op.overloadpacket is aten._grouped_mm and left.ndim == 2 and right.ndim == 3:
                left = left[: args[2][-1]]  # later rows belong to no expert, and may hold anything
            self._record(right, left)
            self._record(left, right)
        elif (op.is_view or op.overloadpacket in _COPIES) and isinstance(args[0], Tensor) and args[0] in self._names:
            for tensor in tree_leaves(result):
                self._names[tensor] = self._names[args[0]]
        return result

    def _record(self, weight: Tensor, x: Tensor) -> None:
        if weight in self._names and x.numel():
            name, amax = self._names[weight], x.abs().amax().float()
            self.amax[name] = torch.maximum(self.amax.get(name, amax), amax)
