"""`quantize_` and `dequantize_`: a model's weights change their storage, and no module changes."""

import contextlib
import dataclasses
import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from float8 import ops, reference
from float8._compat import _torch
from float8._compat._torch import local_part, own_parameters
from float8._compat.classes import is_a
from float8.accuracy.fitting.driver import fit_weights
from float8.accuracy.running import check_batches, copy_of
from float8.model import pipelines, selection
from float8.model.overrides import Overrides
from float8.model.progress import ProgressBar
from float8.model.report import Report, WeightReport
from float8.model.selection import Filter, Owner, Weight, as_matrices, is_convolution, is_transposed
from float8.model.set_loras_state import refuse_set_loras
from float8.model.training import modules_under_adapters
from float8.offload.weight_store import WeightStore, refuse_weights_kept_by_hooks
from float8.recipe import Recipe
from float8.tensor import Float8Tensor, quantize
from float8.tensor.base import STORAGE_ATTRIBUTES
from float8.tensor.quantization import check_options, checked_input_scale
from float8.tensor.strides import strides_of_copy

# Called with each model that has gained or lost fp8 weights. Integrations, which this cannot import, add themselves.
AFTER_QUANTIZING: list[Callable[[nn.Module], None]] = []
# A module's fp8 weights that the user had frozen while they were dense. A cast would drop a mark on the weight itself.
_WERE_FROZEN = "_float8_were_frozen"


def quantize_(
    model: Any,
    recipe: Recipe = Recipe(),  # noqa: B008
    filter_fn: Filter | None = None,
    *,
    overrides: Overrides | None = None,
    batches: Iterable[Any] | None = None,
    convolutions: bool = False,
    input_scales: Mapping[str, float | Tensor] | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
) -> Report:
    """Stores the model's weights in fp8, in place, and freezes them. Bad input raises before anything changes.

    Args:
        model: a module, or a diffusers pipeline. Of that it takes the denoiser, the ControlNets and the large text
            encoders, whose names then begin with the component's. What a `device_map` has offloaded stays there.
        filter_fn: takes a module and its name, and says whether to quantize its weights. It replaces the default,
            which is to leave output heads, embeddings, MoE routers, LoRA adapters, a language model's vision and
            audio towers and a denoiser's sensitive layers alone.
        overrides: maps globs on module names to a recipe, or to None for dense. The first match counts. A layer that
            would be left alone is taken only by a glob that ends in its own name, as "lm_head" or "*.gate" does.
            A tower is taken by a glob that has its name in it, as "*.visual" does.
        batches: inputs of the model, as for `calibrate`. Scales and rounding are fitted to them, and static input
            scales are taken from them. If that fails midway, each weight is either as it was or done.
        convolutions: also stores convolutions' weights in fp8. That saves memory, but they run dequantized.
        input_scales: for `activations="static"`: each weight's input scale, under the weight's name.
        rounding: "nearest" or "stochastic".
        seed: for stochastic rounding. Each weight's own seed comes from this and its name.
    """
    check_options(recipe, rounding, seed)
    if seed is not None:
        ops.seed_tensor(seed, torch.device("cpu"))  # refuses a bad one
    if pipelines.is_pipeline(model):
        if batches is not None:
            raise ValueError(
                "batches are the inputs of one model: pass pipeline.transformer or pipeline.unet with them"
            )
        model = pipelines.worth_quantizing(model)
    store = WeightStore(model)
    ties = store.ties()
    weights = selection.select_weights(model, recipe, filter_fn, convolutions, overrides, ties)
    _refuse_fsdp(model, "quantize_ it before fully_shard, on the meta device if it does not fit")
    refuse_set_loras(model, "quantize_")
    refuse_weights_kept_by_hooks(model, "quantize_")
    chosen = [weight for weight in weights if not weight.skipped]
    products = [weight for weight in chosen if not is_convolution(weight.owners[0])]
    recipes = [recipe, *(weight.recipe for weight in weights)]
    if input_scales is not None and all(each.activations != "static" for each in recipes):
        raise ValueError("input_scales have no effect without activations='static'")
    scales = _input_scales_of(products, input_scales or {}, are_needed=batches is None)
    _check_values(chosen, store)
    if batches is not None:
        batches = _checked_batches(batches, products, rounding, store)

    bytes_before = sum(storage_bytes(owners[0].parameter) for owners in selection.owners_by_parameter(model, ties))
    reports = {weight.name: _report_of_skipped(weight) for weight in weights if weight.skipped}
    try:
        if batches is not None and products:
            reports |= _fit(model, products, batches, scales, store)
        for weight in chosen:
            if weight.name not in reports:
                own_seed = None if seed is None else seed_for(weight.name, seed)
                options = {"input_scale": scales.get(weight.name), "rounding": rounding, "seed": own_seed}
                report = _convert(weight, store, None, **options)
                fallback = None if batches is None else "convolutions are not fitted"
                reports[weight.name] = dataclasses.replace(report, fallback=fallback)
    finally:
        for listener in AFTER_QUANTIZING:
            listener(model)
    saved = sum(report.bytes_before - report.bytes_after for report in reports.values())
    return Report(tuple(reports[weight.name] for weight in weights), bytes_before, bytes_before - saved)


def _fit(
    model: nn.Module, weights: list[Weight], batches: list[Any], input_scales: dict[str, Tensor], store: WeightStore
) -> dict[str, WeightReport]:
    reports = {}
    with contextlib.closing(ProgressBar(lambda done, total: f"{done} of {total} weights fitted")) as bar:
        for weight, stored, fallback in fit_weights(model, weights, batches, input_scales):
            report = _convert(weight, store, stored)
            reports[weight.name] = dataclasses.replace(report, fitted=not fallback, fallback=fallback)
            bar.show(len(reports), len(weights))
    return reports


def _convert(weight: Weight, store: WeightStore, stored: Float8Tensor | None, **options: Any) -> WeightReport:
    """Replaces the weight with `stored`, or else with what `quantize` makes of it."""
    owner = weight.owners[0]
    dense = owner.parameter
    shape, size = tuple(dense.shape), storage_bytes(dense)
    with torch.inference_mode(dense.is_inference()), torch.no_grad():
        # Blocks may span ranks. Gathering one weight at a time gives the bytes that a single process would get.
        whole = dense.full_tensor() if _is_sharded(dense) else store.loaded(owner)  # type: ignore[attr-defined]
        stored = quantize_weight(owner, whole, weight.recipe, **options) if stored is None else stored
        error = None if whole.is_meta else _relative_error(as_matrices(owner, whole), stored)
        del whole
        placed = _sharded_like(dense, stored) if _is_sharded(dense) else stored
        size_after = storage_bytes(placed)
        _replace(weight.owners, placed, False, store)
    return WeightReport(weight.name, shape, size, size_after, error, None)


def _report_of_skipped(weight: Weight) -> WeightReport:
    parameter = weight.owners[0].parameter
    size = storage_bytes(parameter)
    return WeightReport(weight.name, tuple(parameter.shape), size, size, None, weight.skipped)


def dequantize_(model: Any) -> None:
    """Stores a model's or a pipeline's fp8 weights densely again, in their dtype. What rounding lost stays lost.

    They become trainable, unless they were frozen before they were quantized, or are the base of a PEFT adapter.
    """
    model = nn.ModuleDict(pipelines.models_of(model)) if pipelines.is_pipeline(model) else model
    store = WeightStore(model)
    _refuse_fsdp(model, "dequantize_ it before fully_shard, or load its state dict into a dense model")
    refuse_set_loras(model, "dequantize_")
    refuse_weights_kept_by_hooks(model, "dequantize_")
    adapted = modules_under_adapters(model)
    try:
        for owners in selection.owners_by_parameter(model, store.ties()):
            weight: Any = owners[0].parameter
            if isinstance(local_part(weight), Float8Tensor):
                module, attribute = owners[0].module, owners[0].attribute
                stays_frozen = attribute in vars(module).get(_WERE_FROZEN, ()) or module in adapted
                with torch.inference_mode(weight.is_inference()), torch.no_grad():
                    dense = _dense_twin(store.read(owners[0]))
                    _replace(owners, dense, weight.requires_grad or not stays_frozen, store)
    finally:
        for listener in AFTER_QUANTIZING:
            listener(model)


def _dense_twin(weight: Any) -> Tensor:
    local = local_part(weight)
    dense = local._dense_twin() if isinstance(local, Float8Tensor) else local  # accelerate's own files are dense
    if not _is_sharded(weight):
        return dense
    placing = (weight.device_mesh, weight.placements)
    return type(weight).from_local(dense, *placing, shape=weight.shape, stride=weight.stride())


def quantize_weight(owner: Owner, values: Tensor, recipe: Recipe, **options: Any) -> Float8Tensor:
    """Quantizes values for the owner's weight, with rows of scales along its outputs, however it is laid out."""
    if is_convolution(owner):
        recipe = dataclasses.replace(recipe, activations="none")
    stored = quantize(as_matrices(owner, values), recipe, **options)
    if is_convolution(owner):
        return stored._with(strides_of_copy(values), columns=tuple(values.shape[1:]))
    return stored._with(transposed=is_transposed(owner))


def seed_for(name: str, seed: int) -> int:
    """Returns a weight's own seed. Users' results depend on it, so this never changes."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:8], "little")


def storage_bytes(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor):
        return 0
    tensor = local_part(tensor)
    parts = tensor._inner_tensors() if isinstance(tensor, Float8Tensor) else [tensor]
    return sum(part.numel() * part.itemsize for part in parts)


def _replace(owners: list[Owner], value: Tensor, requires_grad: bool, store: WeightStore) -> None:
    _note_if_frozen(owners, value)
    if resident := store.replace(owners, value, requires_grad):
        is_in_place = len(resident) == len(owners)
        replace_parameter(resident, value if is_in_place else value.to(resident[0].parameter.device), requires_grad)


def replace_parameter(owners: list[Owner], value: Tensor, requires_grad: bool) -> None:
    """Gives a parameter new storage, of any tensor type, everywhere that it is tied. It keeps its attributes."""
    old = owners[0].parameter
    new = nn.Parameter(value, requires_grad=requires_grad)
    new.__dict__.update(
        {key: item for key, item in old.__dict__.items() if key not in (*STORAGE_ATTRIBUTES, "_is_param")}
    )
    if isinstance(old, Float8Tensor) and isinstance(new, Float8Tensor):
        new._set_fp8_gradients(old._layout.fp8_gradients)
    _note_if_frozen(owners, value)
    # A swap also reaches references from outside the model, but torch refuses one while a view, an autograd graph or
    # compiled code refers to the parameter.
    can_swap = _torch.use_count(old) == 1 and not weakref.getweakrefs(old)
    for owner in owners:  # Even before a swap: compiled code checks a parameter only if its module's table has changed.
        own_parameters(owner.module)[owner.attribute] = new
    if can_swap:
        torch.utils.swap_tensors(old, new)
        for owner in owners:
            own_parameters(owner.module)[owner.attribute] = old


def _note_if_frozen(owners: list[Owner], value: Tensor) -> None:
    for owner in owners:
        names = vars(owner.module).pop(_WERE_FROZEN, set())
        if not isinstance(local_part(value), Float8Tensor):
            names = names - {owner.attribute}
        elif not (owner.parameter.requires_grad or isinstance(local_part(owner.parameter), Float8Tensor)):
            names = names | {owner.attribute}
        if names:
            vars(owner.module)[_WERE_FROZEN] = names


def _input_scales_of(weights: list[Weight], given: Mapping[str, float | Tensor], are_needed: bool) -> dict[str, Tensor]:
    static = [weight.owners[0] for weight in weights if weight.recipe.activations == "static"]
    if are_needed and (missing := [owner.name for owner in static if owner.name not in given]):
        raise ValueError(f"activations='static' needs batches, or input_scales for {', '.join(missing)}")
    return {
        owner.name: checked_input_scale(given[owner.name], _on_cpu_if_meta(owner.parameter), owner.name)
        for owner in static
        if owner.name in given
    }


def _on_cpu_if_meta(weight: Tensor) -> Tensor:
    """Returns a place for the input scale, which has to keep its value while its weight is offloaded."""
    return torch.empty((), device="cpu").expand(weight.shape) if weight.is_meta else weight


def _check_values(weights: list[Weight], store: WeightStore) -> None:
    if broken := [weight.name for weight in weights if not _is_finite(store.read(weight.owners[0]))]:
        raise ValueError(f"NaN or inf in {', '.join(broken)}, which fp8 weights cannot store; the model is unchanged")
    for weight in weights:
        owner = weight.owners[0]
        if _is_sharded(owner.parameter):  # a rehearsal on the meta device raises if the shards cannot be represented
            blank = torch.empty(owner.parameter.shape, device="meta")
            unscaled = dataclasses.replace(weight.recipe, activations="none")
            _sharded_like(owner.parameter, quantize_weight(owner, blank, unscaled))


def _checked_batches(batches: Iterable[Any], weights: list[Weight], rounding: str, store: WeightStore) -> list[Any]:
    check_batches(batches)
    if rounding != "nearest":
        raise ValueError("batches choose the rounding, so they do not go with rounding='stochastic'")
    for weight in weights:
        owner = weight.owners[0]
        if _is_sharded(owner.parameter):
            raise ValueError(f"{weight.name} is sharded, and fitting needs each weight whole: fit before sharding")
        if owner.parameter.is_meta and store.accelerate_loader_of(owner) is None:
            raise ValueError(f"{weight.name} is on the meta device, and fitting needs its values: load them first")
    if not (listed := [copy_of(batch) for batch in batches]):  # a loader may fill one buffer again and again
        raise ValueError("batches is empty, so there is nothing to fit to")
    return listed


def _refuse_fsdp(model: nn.Module, advice: str) -> None:
    if any(is_a(module, "FSDPModule") for module in model.modules()):
        raise ValueError(f"FSDP has already fixed how this model's weights are stored: {advice}")


def _is_sharded(weight: Tensor) -> bool:
    return local_part(weight) is not weight


def _sharded_like(weight: Any, whole: Float8Tensor) -> Any:
    from torch.distributed.tensor import distribute_tensor  # only a program that uses it pays for the import

    return distribute_tensor(whole, weight.device_mesh, weight.placements)


def _is_finite(weight: Any) -> bool:
    if weight.is_meta:
        return True
    if _is_sharded(weight):
        weight = weight.detach().full_tensor()  # so that every rank comes to the same answer
    # The extremes need no scratch memory, and a NaN shows in both.
    return all(extreme.float().isfinite() for extreme in torch.aminmax(weight.detach()))


def _relative_error(dense: Tensor, stored: Float8Tensor) -> float:
    unit = stored._scale.max()  # keeps the squares of tiny or huge values in range
    squares = unit.new_zeros(2)
    parts = (dense, stored._qdata, stored._scale)
    for matrix, qdata, scale in zip(*(part.unbind() if dense.ndim == 3 else [part] for part in parts), strict=True):
        for rows in reference.row_chunks(matrix):
            original = matrix[rows].float() / unit
            rounded = reference.dequantize_rows(qdata, scale, stored._block, rows, torch.float32)
            change = rounded.div_(unit).sub_(original)
            squares += torch.stack((change.square_().sum(), original.square_().sum()))
    change_squared, norm_squared = squares.tolist()
    return math.sqrt(change_squared / norm_squared) if norm_squared else 0.0
