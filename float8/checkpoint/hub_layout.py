"""Between a transformers model's own names and layouts, and those of its checkpoints on the hub, which servers read.

In memory, Mixtral has `mlp.experts.gate_up_proj`. On the hub it has `block_sparse_moe.experts.0.w1.weight`, and so on.
"""

import collections
import dataclasses
import functools
import warnings
from typing import Any

from torch import nn

from float8.checkpoint import experts, flux
from float8.checkpoint.architecture import NoModel, meta_model
from float8.checkpoint.lazy_tensors import Checkpoint, Layer
from float8.checkpoint.rearranging import Step, rearranged
from float8.model._transformers import OLDEST_TRANSFORMERS, Reversal, converted, destinations, has_transformers
from float8.model.metadata import some
from float8.model.selection import is_a


def _has_conversions(model: nn.Module) -> bool:
    return is_a(model, "PreTrainedModel") and has_transformers(OLDEST_TRANSFORMERS)


def in_hub_layout(checkpoint: Checkpoint, model: Any, dense_unstacked: tuple[str, ...]) -> Checkpoint:
    """`model` is the one whose state dict the checkpoint is, or None if the checkpoint was read from files."""
    is_state_dict = model is not None
    if not is_state_dict and "model_type" in (checkpoint.config or {}):
        try:
            model = meta_model(checkpoint.config)
        except NoModel:
            return checkpoint
    if not _has_conversions(model):
        return checkpoint

    state, reversal, found = model.state_dict(), Reversal(model), destinations(checkpoint.entries, model)
    own_keys = [key for key in checkpoint.entries if key in state and (is_state_dict or not found[key].converter)]
    groups = collections.defaultdict(list)
    for key in own_keys:
        groups[reversal.group_of(key)].append(key)
    tied = [name for name in model.all_tied_weights_keys if name in state]
    names = {old: new for new, old in reversal.apply({key: key for key in (*groups.pop(None, ()), *tied)}).items()}
    # transformers does not undo every renaming rightly. A key that it would not load again keeps the model's name.
    back = destinations(names.values(), model)
    names = {old: new if back[new].parameter == old else old for old, new in names.items()}

    result = rearranged(_without_retied(checkpoint, model), [Step(k, reversal.apply) for k in groups.values()], names)
    result = experts.unstacked(result, model, dense_unstacked)
    if widened := [
        k for k, e in result.entries.items() if checkpoint.entries[result.origins[k]].recipe and not e.recipe
    ]:
        warnings.warn(f"{some(widened)} cannot be put in the hub's layout in fp8, and are stored densely", stacklevel=1)
    layers = _layers([*result.entries, *(names[name] for name in tied)], model)
    return dataclasses.replace(result, layers=layers)


def _without_retied(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """Leaves out what readers tie again by themselves."""
    ties = checkpoint.ties
    retied = {
        alias for alias, name in model.all_tied_weights_keys.items() if ties.get(alias, alias) == ties.get(name, name)
    }
    return dataclasses.replace(checkpoint, entries={k: e for k, e in checkpoint.entries.items() if k not in retied})


def _layers(keys: list[str], model: nn.Module) -> dict[str, list[Layer]]:
    shapes = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}

    def layer(parameter: str) -> Layer:
        name = parameter.rpartition(".")[0]
        return Layer(name, isinstance(model.get_submodule(name), nn.Linear) or len(shapes[parameter]) == 3)

    found = destinations(keys, model).items()
    return {key: [layer(name) for name in to.parameters if len(shapes.get(name, ())) > 1] for key, to in found}


def in_model_layout(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """Renames and stacks as transformers does when it loads. Prefixes are left as they are."""
    if is_a(model, "FluxTransformer2DModel"):
        return flux.with_diffusers_names(checkpoint, model)
    if not _has_conversions(model):
        return checkpoint
    checkpoint = experts.stacked(checkpoint, model.config.model_type)
    state, base, found = model.state_dict(), f"{model.base_model_prefix}.", destinations(checkpoint.entries, model)
    if all(name in checkpoint.entries and checkpoint.entries[name].shape == state[name].shape for name in state):
        return checkpoint  # the model's own state dict
    found = {key: destination for key, destination in found.items() if destination.parameter in state}
    groups = collections.defaultdict(list)
    for key, destination in found.items():
        if destination.converter:
            groups[destination.parameter].append(key)
    steps = [Step(keys, functools.partial(converted, found=found, model=model)) for keys in groups.values()]
    result = rearranged(checkpoint, steps, {key: destination.parameter for key, destination in found.items()})
    if model.base_model is model and any(key.startswith(base) and key not in state for key in found):
        # It was saved with a head, which the search for a prefix will leave out.
        result = rearranged(result, [], {name: base + name for name in state})
    return result
