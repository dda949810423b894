"""`quantize_` and `dequantize_`: a model's weights change their storage, and no module changes."""

import hashlib
import math
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from float8 import ops, reference
from float8.model.report import Report, WeightReport
from float8.model.selection import Filter, Owner, Weight, owners_by_parameter, select_weights
from float8.recipe import Recipe
from float8.tensor import Float8Tensor, quantize
from float8.tensor.base import STORAGE_ATTRIBUTES
from float8.tensor.quantization import check_options, checked_input_scale


def quantize_(
    model: nn.Module,
    recipe: Recipe = Recipe(),  # noqa: B008
    filter_fn: Filter | None = None,
    *,
    input_scales: Mapping[str, float | Tensor] | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
) -> Report:
    """Stores the model's weights in fp8, in place, and freezes them. Bad input raises before anything changes.

    Args:
        filter_fn: takes a module and its name, and says whether to quantize its weights. It replaces the default,
            which is to leave output heads, embeddings, MoE routers and LoRA adapters alone.
        input_scales: for `activations="static"`: each weight's input scale, under the weight's name.
        rounding: "nearest" or "stochastic".
        seed: for stochastic rounding. Each weight's own seed comes from this and its name.
    """
    check_options(recipe, rounding, seed)
    if seed is not None:
        ops.seed_tensor(seed, torch.device("cpu"))  # refuses a bad one
    weights = select_weights(model, recipe, filter_fn)
    chosen = [weight.owners[0] for weight in weights if not weight.skipped]
    scales = _input_scales_of(chosen, recipe, input_scales)
    if broken := [owner.name for owner in chosen if not _is_finite(owner.parameter)]:
        raise ValueError(f"NaN or inf in {', '.join(broken)}, which fp8 weights cannot store; the model is unchanged")

    def convert(weight: Weight) -> WeightReport:
        name, dense = weight.owners[0].name, weight.owners[0].parameter
        shape, size = tuple(dense.shape), storage_bytes(dense)
        if weight.skipped:
            return WeightReport(name, shape, size, size, None, weight.skipped)
        own_seed = None if seed is None else seed_for(name, seed)
        with torch.inference_mode(dense.is_inference()), torch.no_grad():
            stored, error = _quantize(dense, weight.transposed, recipe, scales.get(name), rounding, own_seed)
            size_after = storage_bytes(stored)
            replace_parameter(weight.owners, stored, requires_grad=False)
        return WeightReport(name, shape, size, size_after, error, None)

    bytes_before = sum(storage_bytes(parameter) for parameter in model.parameters())
    reports = tuple(convert(weight) for weight in weights)
    return Report(reports, bytes_before, bytes_before - sum(each.bytes_before - each.bytes_after for each in reports))


def dequantize_(model: nn.Module) -> None:
    """Stores the model's fp8 weights densely again, in their original dtype. What rounding lost stays lost."""
    for owners in owners_by_parameter(model):
        weight = owners[0].parameter
        if isinstance(weight, Float8Tensor):
            requires_grad = weight.requires_grad or weight.__dict__.pop("_was_trainable", False)
            with torch.inference_mode(weight.is_inference()), torch.no_grad():
                replace_parameter(owners, weight.dequantize(), requires_grad)


def seed_for(name: str, seed: int) -> int:
    """A weight's own seed. Users' results depend on it, so this never changes."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:8], "little")


def storage_bytes(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor):
        return 0
    parts = tensor._inner_tensors() if isinstance(tensor, Float8Tensor) else [tensor]
    return sum(part.numel() * part.itemsize for part in parts)


def replace_parameter(owners: list[Owner], value: Tensor, requires_grad: bool) -> None:
    """Gives a parameter new storage, of any tensor type, everywhere that it is tied. It keeps its attributes."""
    old = owners[0].parameter
    new = nn.Parameter(value, requires_grad=requires_grad)
    new.__dict__.update(
        {key: item for key, item in old.__dict__.items() if key not in (*STORAGE_ATTRIBUTES, "_is_param")}
    )
    if old.requires_grad and not requires_grad and isinstance(value, Float8Tensor):
        new.__dict__["_was_trainable"] = True
    # A swap also reaches references from outside the model, but torch refuses one while a view, an autograd graph or
    # compiled code refers to the parameter.
    if old._use_count() == 1 and not weakref.getweakrefs(old):  # type: ignore[attr-defined]
        torch.utils.swap_tensors(old, new)
    else:
        for owner in owners:
            owner.module._parameters[owner.attribute] = new


def _input_scales_of(
    chosen: list[Owner], recipe: Recipe, given: Mapping[str, float | Tensor] | None
) -> dict[str, Tensor]:
    if recipe.activations != "static":
        if given is not None:
            raise ValueError("input_scales have no effect without activations='static'")
        return {}
    if missing := [owner.name for owner in chosen if owner.name not in (given or {})]:
        raise ValueError(f"activations='static' needs input_scales for {', '.join(missing)}")
    return {owner.name: checked_input_scale((given or {})[owner.name], owner.parameter, owner.name) for owner in chosen}


def _is_finite(weight: Tensor) -> bool:
    # The extremes need no scratch memory, and a NaN shows in both.
    return weight.is_meta or all(extreme.float().isfinite() for extreme in torch.aminmax(weight.detach()))


def _quantize(
    dense: Tensor, transposed: bool, recipe: Recipe, input_scale: Tensor | None, rounding: str, seed: int | None
) -> tuple[Float8Tensor, float | None]:
    dense = dense.detach().mT if transposed else dense.detach()
    stored = quantize(dense, recipe, input_scale=input_scale, rounding=rounding, seed=seed)
    return stored._with(transposed=transposed), None if dense.is_meta else _relative_error(dense, stored)


def _relative_error(dense: Tensor, stored: Float8Tensor) -> float:
    unit = stored.scale.max()  # keeps the squares of tiny or huge values in range
    squares = unit.new_zeros(2)
    parts = (dense, stored.qdata, stored.scale)
    for matrix, qdata, scale in zip(*(part.unbind() if dense.ndim == 3 else [part] for part in parts), strict=True):
        for rows in reference.row_chunks(matrix):
            original = matrix[rows].float() / unit
            change = (
                reference.dequantize_rows(qdata, scale, stored._block, rows, torch.float32).div_(unit).sub_(original)
            )
            squares += torch.stack((change.square_().sum(), original.square_().sum()))
    change_squared, norm_squared = squares.tolist()
    return math.sqrt(change_squared / norm_squared) if norm_squared else 0.0
