"""What a set of LoRAs does to each parameter of a model or a pipeline. Every fault is found here, before any merge."""

import collections
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from float8._compat._diffusers import FUSED_PROJECTIONS
from float8._compat._torch import local_part
from float8._compat.classes import is_a
from float8.lora.experts import stacked, targeted_parameter, unstacked
from float8.lora.files import Lora, Source
from float8.lora.layers import updates_of
from float8.lora.other_architectures import in_diffusers_names
from float8.lora.strengths import Strength, Strengths, checked_strength
from float8.lora.updates import Difference, Update
from float8.metadata import blame, some
from float8.model.pipelines import is_denoiser, is_pipeline, models_of
from float8.model.selection import Owner, is_convolution, is_transposed
from float8.names.adapters import Layers, Names
from float8.names.tables import Link
from float8.offload.weight_store import WeightStore

Loras = Source | Iterable[Source | tuple[Source, Strength]]


class Target(NamedTuple):
    owners: list[Owner]
    updates: list[Update]


class _Change(NamedTuple):
    component: str
    name: str  # of the parameter that the file means, which `owners` may hold a fused copy of
    owners: list[Owner]
    update: Update


class Plan(NamedTuple):
    """Holds the updates of one model's parameters."""

    model: nn.Module
    component: str  # its name in the pipeline, or ""
    store: WeightStore
    targets: dict[int, Target]  # by the id of the parameter, in the model's order

    @property
    def names(self) -> list[str]:
        return [f"{self.component}.{target.owners[0].name}".lstrip(".") for target in self.targets.values()]


def matrix_shape(owner: Owner) -> tuple[int, ...]:
    """Returns the parameter's shape as updates see it: [outputs, inputs], or a stack of those."""
    shape = tuple(owner.parameter.shape)
    if is_transposed(owner):
        return *shape[:-2], shape[-1], shape[-2]
    if len(shape) == 3 and shape[0] > 1 and not is_convolution(owner):
        return shape
    return _flattened(shape)


def _flattened(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def plan_merges(model_or_pipeline: Any, loras: Loras, strict: bool) -> list[Plan]:
    models = models_of(model_or_pipeline) if is_pipeline(model_or_pipeline) else {"": model_or_pipeline}
    names = Names(models)
    found: dict[tuple[nn.Module, int], Target] = {}
    for source, strength in lora_pairs(loras):
        lora = Lora(source)
        if is_pipeline(model_or_pipeline):
            lora = in_diffusers_names(lora, model_or_pipeline, names)
        strengths, changes = Strengths(strength), list(_updates(lora, names, strict))
        changes += _in_other_denoisers(lora, models, {each.component for each in changes}, strengths, strict)
        for component, name, owners, update in changes:
            if (own_strength := strengths.of(f"{component}.{name}".lstrip("."))) is not None:
                target = found.setdefault((models[component], id(owners[0].parameter)), Target(owners, []))
                target.updates.append(update._replace(strength=own_strength))
        strengths.refuse_unused_globs(lora.name)

    plans: list[Plan] = []
    for component, model in models.items():
        if any(plan.model is model for plan in plans):  # a pipeline may hold one model under two names
            continue
        keys = ((model, id(parameter)) for parameter in model.parameters())
        plan = Plan(model, component, WeightStore(model), {key[1]: found[key] for key in keys if key in found})
        _check(plan)
        plans.append(plan)
    return plans


def lora_pairs(loras: Loras) -> list[tuple[Source, Strength]]:
    pairs = []
    sources = str | os.PathLike | Mapping
    for item in [loras] if isinstance(loras, sources) else loras:
        pair = (item, 1.0) if isinstance(item, sources) else item
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"loras must be one source or a list of (source, strength), but holds {repr(pair)[:80]}")
        pairs.append((pair[0], checked_strength(pair[1])))
    return pairs


def _in_other_denoisers(
    lora: Lora, models: dict[str, nn.Module], changed: set[str], strengths: Strengths, strict: bool
) -> Iterator[_Change]:
    """Yields the changes to further denoisers that a glob names. A file's own keys mean only the first."""
    denoisers = sorted(filter(is_denoiser, models), key=len)
    for other in denoisers[1:]:
        if other not in changed and strengths.names(other):
            changes = _updates(lora, Names(models | {denoisers[0]: models[other]}), strict)
            yield from (each._replace(component=other) for each in changes if each.component == denoisers[0])


def _updates(lora: Lora, names: Names, strict: bool) -> Iterator[_Change]:
    unmatched = list(lora.other_keys)
    # Of a layer with a key that is not understood, the rest would be merged wrongly.
    unclear = {key[: dot.start()] for key in unmatched for dot in re.finditer(r"\.", key)}
    named: dict[tuple, str] = {}  # the file's name for each part of a parameter that it has changed
    single_experts: dict[tuple[str, Link], dict[int, Update]] = collections.defaultdict(dict)
    modules = {layer: re.sub(r"(\.base_layer)+$", "", layer) for layer in lora.layers}
    with blame(lora.name):
        names.learn(modules.values())
    for layer, parts in lora.layers.items():
        with blame(lora.name):
            found = names.find(modules[layer])
        if found is None or (layer in unclear and not strict):
            unmatched += lora.keys[layer].values()
            continue
        component, meaning = found
        layers, options = names.layers[component], lora.options_of(layer)
        try:
            updates = updates_of(layer, parts, options)
        except ValueError as error:
            raise ValueError(f"{lora.name} {error} for {layer}") from None
        if attribute := targeted_parameter(layer, meaning, layers, options.target_parameters):
            owner = layers.parameters[meaning.names[0]][attribute][0]
            name = f"{layer.split('.base_layer')[0]}.{attribute}"
            updates = {attribute: unstacked(updates["weight"], owner, name, lora)} if "weight" in updates else updates
        if not all(attribute in layers.parameters[name] for attribute in updates for name in meaning.names):
            unmatched += lora.keys[layer].values()
            continue
        if layers.architecture and len(meaning.names) > 1 and any(".default." in k for k in lora.keys[layer].values()):
            meaning = meaning._replace(head_size=layers.architecture.diffsynth_head_size)
        # A model whose projections were fused is trained with adapters on both the fused layer and its parts.
        is_fused = layer.endswith(tuple(FUSED_PROJECTIONS))
        for attribute, update in updates.items():
            for name in meaning.names:
                place = component, name, attribute, meaning.part, meaning.expert, is_fused
                if (other := named.setdefault(place, layer)) != layer:
                    raise ValueError(
                        f"{lora.name} has both {other} and {layer} for one layer. Keep the keys of only one"
                    )
            if meaning.expert is not None:
                single_experts[component, meaning._replace(expert=None)][meaning.expert] = update
                continue
            with blame(lora.name, layer):
                yield from _placed(update, component, attribute, meaning, layers)
    for (component, meaning), of_experts in single_experts.items():
        with blame(lora.name, meaning.names[0]):
            update = stacked(of_experts, names.layers[component].outputs(meaning.names[0]))
            yield from _placed(update, component, "weight", meaning, names.layers[component])
    if unmatched:
        message = f"these keys of {lora.name} match no weight of the model: {some(sorted(unmatched))}"
        if strict:
            raise ValueError(f"{message}. strict=False leaves them out")
        warnings.warn(f"{message}. They are left out", stacklevel=4)


def _placed(update: Update, component: str, attribute: str, meaning: Link, layers: Layers) -> Iterator[_Change]:
    """Shares the update's rows out among the layers that it means."""
    parameters = [layers.parameters[name][attribute] for name in meaning.names]
    shapes = [matrix_shape(owners[0]) for owners in parameters]
    outputs = [each[-2] // meaning.parts for each in shapes]
    shape = (*shapes[0][:-2], sum(outputs), shapes[0][-1])
    if isinstance(change := update.change, Difference) and len(parameters) == 1:  # it is laid out as the parameter is
        owner = parameters[0][0]
        fits = meaning.shape and change.values.numel() == owner.parameter.numel()
        if meaning.parts == 1 and (fits or change.shape == _flattened(owner.parameter.shape)):
            values = change.values.reshape(owner.parameter.shape)
            update = update._replace(change=Difference(values.mT if is_transposed(owner) else values.reshape(shape)))
    _check_shapes(update, shape, parameters[0][0])

    rows = meaning.in_model_order(torch.arange(shape[-2]))
    if meaning.head_size:
        rows = rows.view(-1, len(parameters), meaning.head_size).transpose(0, 1).flatten()
    for name, owners, own_rows in zip(meaning.names, parameters, rows.split(outputs), strict=True):
        part = update.take(own_rows) if len(parameters) > 1 or meaning.order else update
        part = part._replace(first_row=meaning.part * shape[-2])
        yield (own := _Change(component, f"{name}.{attribute}", owners, part))
        for fused, first_row in layers.fused_copies(name):
            yield own._replace(owners=layers.parameters[fused][attribute], update=part._replace(first_row=first_row))


def _check_shapes(update: Update, shape: tuple[int, ...], owner: Owner) -> None:
    if update.change.shape != shape:
        raise ValueError(f"it is an update {list(update.change.shape)}, but {owner.name} needs {list(shape)}")
    channels = owner.parameter.shape[1] if is_convolution(owner) else shape[-1]
    if update.magnitude is not None and update.magnitude.shape not in ((shape[-2], 1), (1, channels)):
        raise ValueError(f"its magnitude {list(update.magnitude.shape)} does not fit {owner.name}, of {list(shape)}")


def _check(plan: Plan) -> None:
    is_fsdp = any(is_a(each, "FSDPModule") or is_a(each, "FullyShardedDataParallel") for each in plan.model.modules())
    for name, (owners, updates) in zip(plan.names, plan.targets.values(), strict=True):
        parameter = owners[0].parameter
        if is_fsdp or local_part(parameter) is not parameter:
            raise ValueError(f"{name} is sharded, and a merge would not reach its shards. Merge before sharding")
        if parameter.is_meta and plan.store.loader_of(owners[0]) is None:
            raise ValueError(f"{name} is on the meta device, so there is nothing to merge into")
        if not parameter.is_floating_point():
            raise ValueError(f"{name} is {parameter.dtype}, so nothing can be merged into it")
        # Ruling overflow out here spares each merge a wait for the GPU, and none can stop halfway through a model.
        limit = min(torch.finfo(parameter.dtype).max, torch.finfo(torch.float32).max)
        if not sum(update.bound() for update in updates) < limit / 2:
            raise ValueError(f"the update of {name} is not finite, or so large that {parameter.dtype} may overflow")
        _check_ties(name, owners, updates)
    if plan.targets:
        plan.store.refuse_unseen_offloading([target.owners[0] for target in plan.targets.values()])
        _refuse_offloaded_ties(plan)


def _refuse_offloaded_ties(plan: Plan) -> None:
    """Refuses the ties that `_check_ties` cannot see, since accelerate gives each layer a placeholder of its own."""
    ties = plan.store.ties()
    for name, (owners, _) in zip(plan.names, plan.targets.values(), strict=True):
        if source := ties.get(owners[0].name):
            others = {each for each in ties if ties[each] == source} - {owner.name for owner in owners}
            if others:
                raise ValueError(
                    f"{name} is tied to {some(sorted(others))} and offloaded by accelerate, so a merge would undo "
                    "that tie. Run an adapter unmerged with PEFT, and merge a diff before offloading"
                )


def _check_ties(name: str, owners: list[Owner], updates: list[Update]) -> None:
    """Refuses an adapter on a tied weight, since a merge reaches all of its layers, as only a `diff` is meant to."""
    others = [owner for owner in owners if owner.module is not owners[0].module]
    is_one_kind = all(type(owner.module) is type(owners[0].module) for owner in others)
    if others and not (is_one_kind and all(isinstance(update.change, Difference) for update in updates)):
        raise ValueError(
            f"{name} is tied to {some([owner.name for owner in others])}, so a merge would change all of them, where "
            "the adapter changes only one. Run it unmerged with PEFT, or first give that layer a weight of its own"
        )
