"""Between a model's own names and layouts, and those of the files that other programs read and write.

In memory, Mixtral has `mlp.experts.gate_up_proj`. On the hub it has `block_sparse_moe.experts.0.w1.weight`, and so on.
A denoiser's single file has the names of the model's original code, by which alone ComfyUI finds scales.
"""

import collections
import dataclasses
import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from float8.checkpoint import experts
from float8.checkpoint.architecture import NoModel, meta_model
from float8.checkpoint.lazy_tensors import Checkpoint, Layer
from float8.checkpoint.rearranging import Step, rearranged
from float8.model._transformers import OLDEST_TRANSFORMERS, Reversal, converted, destinations, has_transformers
from float8.model.metadata import some
from float8.model.selection import is_a
from float8.names.denoisers import architecture_of
from float8.names.tables import Architecture, Link

_DENOISER_PREFIXES = ("", "model.diffusion_model.")  # Beside one, a file may hold a VAE and text encoders.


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
    """Takes a denoiser's original names, and renames and stacks as transformers does when it loads."""
    if architecture := architecture_of(model, model.state_dict()):
        return _with_diffusers_names(checkpoint, architecture, model.state_dict())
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


def _with_diffusers_names(checkpoint: Checkpoint, architecture: Architecture, state: dict[str, Tensor]) -> Checkpoint:
    def split(link: Link, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        parts = _joined(link, tensors).split([len(state[name]) for name in link.names])
        return dict(zip(link.names, parts, strict=True))

    links, entries = architecture.all_links(state), checkpoint.entries
    originals = links.keys() - state.keys()
    counts = {prefix: sum(prefix + key in entries for key in originals) for prefix in _DENOISER_PREFIXES}
    if not counts[prefix := max(counts, key=counts.__getitem__)]:
        return checkpoint
    entries = {key: entry for key, entry in entries.items() if key.startswith(prefix)}
    found = {key: links.get(name := key.removeprefix(prefix), Link((name,))) for key in entries}
    steps = [Step([key], functools.partial(split, link)) for key, link in found.items() if not link.is_renaming]
    names = {key: link.names[0] for key, link in found.items()}
    return rearranged(dataclasses.replace(checkpoint, entries=entries), steps, names)


def with_original_names(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    def join(key: str, link: Link, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: _joined(link, tensors)}

    links = architecture.links(checkpoint.entries).items()
    return rearranged(checkpoint, [Step([*link.names], functools.partial(join, key, link)) for key, link in links])


def _joined(link: Link, tensors: dict[str, Tensor]) -> Tensor:
    first, *others = tensors.values()
    whole = torch.cat([first, *others]) if others else first
    return torch.cat(whole.chunk(2)[::-1]) if link.has_swapped_halves else whole
