"""Between a model's own names and layouts, and those of the files that other programs read and write.

In memory, Mixtral has `mlp.experts.gate_up_proj`. On the hub it has `block_sparse_moe.experts.0.w1.weight`, and so on.
A denoiser's single file has the names of the model's original code, by which alone ComfyUI finds scales.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from float8._compat._diffusers import FUSED_PROJECTIONS, is_diffusers_class, renamed_attention_keys
from float8._compat._transformers import Reversal, converted, destinations, has_conversions
from float8.checkpoint.architecture import NoModel, meta_model
from float8.checkpoint.lazy_tensors import Checkpoint, Entry, Layer, stored_the_other_way
from float8.checkpoint.rearranging import Step, rearranged
from float8.metadata import CheckpointError, some
from float8.names.denoisers import architecture_of
from float8.names.denoisers.flux import FLUX_1, is_flux
from float8.names.language_models import STACK, experts_left_by_transformers, experts_one_by_one
from float8.names.tables import Architecture, Link, is_within
from float8.tensor import Float8Tensor

# Outside its prefix, a denoiser's file may hold a VAE and text encoders.
_DENOISER_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "model.model.", "model.", "net.")


def in_hub_layout(checkpoint: Checkpoint, model: Any, dense_unstacked: tuple[str, ...] | None) -> Checkpoint:
    """Gives a transformers model the names and layouts that its architecture has on the hub.

    Args:
        model: the one whose state dict the checkpoint is, or None if the checkpoint was read from files.
        dense_unstacked: the architectures whose dense experts are split, as fp8 ones always are. With None, experts
            that an export had split are stacked again, as in the architecture's dense checkpoints.
    """
    is_state_dict = model is not None
    if not is_state_dict and "model_type" in (checkpoint.config or {}):
        try:
            model = meta_model(checkpoint.config)
        except NoModel:
            return checkpoint
    if not has_conversions(model):
        return checkpoint
    if dense_unstacked is None:
        checkpoint = dataclasses.replace(with_stacked_experts(checkpoint, model), origins={})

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
    result = _unstacked(result, model, dense_too=model.config.model_type in (dense_unstacked or ()))
    if widened := [
        k for k, e in result.entries.items() if checkpoint.entries[result.origins[k]].recipe and not e.recipe
    ]:
        warnings.warn(f"{some(widened)} cannot be put in the hub's layout in fp8, and are stored densely", stacklevel=1)
    layers = _layers([*result.entries, *(names[name] for name in tied)], model)
    return dataclasses.replace(result, layers=layers)


def _unstacked(checkpoint: Checkpoint, model: Any, dense_too: bool) -> Checkpoint:
    """Servers take fp8 experts one by one, even where transformers leaves them stacked."""
    entries, state = checkpoint.entries, model.state_dict()
    stacks = destinations(filter(STACK.fullmatch, entries), model)
    has_fp8 = {key.rpartition(".")[0] for key in stacks if entries[key].recipe}
    split = {to.parameter: key for key, to in stacks.items() if dense_too or key.rpartition(".")[0] in has_fp8}
    links = {}
    for key, link in experts_one_by_one(split.values(), model).items():
        stack = split[link.names[0]]
        is_turned = entries[stack].shape != state[link.names[0]].shape
        links[key] = link._replace(names=(stack,), is_transposed=link.is_transposed != is_turned)
    # Qwen3-VL's dense stacks are transposed on the hub. transformers goes by their shape to turn them back.
    turned = [
        Step([key], lambda tensors: {name: tensor.mT for name, tensor in tensors.items()})
        for key, to in stacks.items()
        if to.operations == ["Transpose"] and to.parameter not in split
        if entries[key].shape == state[to.parameter].shape != state[to.parameter].mT.shape
    ]
    return _to_file(rearranged(checkpoint, turned), links)


def with_stacked_experts(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """Stacks the experts that transformers would not. The model may be on the meta device."""
    return _to_model(checkpoint, experts_left_by_transformers(checkpoint.entries, model), model.state_dict())


def _without_retied(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """Leaves out what readers tie again by themselves."""
    tied = model.all_tied_weights_keys.items()
    retied = {alias for alias, name in tied if checkpoint.holder_of(alias) == checkpoint.holder_of(name)}
    return dataclasses.replace(checkpoint, entries={k: e for k, e in checkpoint.entries.items() if k not in retied})


def _layers(keys: list[str], model: nn.Module) -> dict[str, list[Layer]]:
    shapes = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}
    return {
        key: [_layer(name, model, to.converts_whole_layer) for name in to.parameters if len(shapes.get(name, ())) > 1]
        for key, to in destinations(keys, model).items()
    }


def _layer(parameter: str, model: nn.Module, is_converted_whole: bool = False) -> Layer:
    name, _, attribute = parameter.rpartition(".")
    module = model.get_submodule(name)
    is_stack = getattr(module, attribute).ndim == 3
    return Layer(name, isinstance(module, nn.Linear) or is_stack, is_converted_whole and not is_stack)


def with_current_attention_names(checkpoint: Checkpoint, model: Any = None) -> Checkpoint:
    """Renames the attention in a file of diffusers' first releases. Without a model, it goes by the config's."""
    if not any(key.endswith(".proj_attn.weight") for key in checkpoint.entries):
        return checkpoint
    if model is None:
        with contextlib.suppress(NoModel):
            model = meta_model(checkpoint.config)
    if not is_diffusers_class(type(model)):
        return checkpoint
    return rearranged(checkpoint, [], renamed_attention_keys(model, checkpoint.entries))


def in_model_layout(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """Takes a denoiser's original names, and renames and stacks as diffusers and transformers do when they load."""
    checkpoint = with_current_attention_names(checkpoint, model)
    if architecture := architecture_of(model, model.state_dict()):
        if off := [name for name in architecture.switched_on_by(checkpoint.entries) if not model.config.get(name)]:
            raise CheckpointError(f"its marker needs a model that is built with {off[0]}=True", checkpoint.folder)
        return _with_diffusers_names(checkpoint, architecture, model.state_dict())
    if not has_conversions(model):
        return checkpoint
    checkpoint = with_stacked_experts(checkpoint, model)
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
    links, entries = architecture.all_links(state), checkpoint.entries
    prefix = max(_DENOISER_PREFIXES, key=lambda prefix: sum(prefix + key in entries for key in (*links, *state)))
    names = {key: key.removeprefix(prefix) for key in entries if key.startswith(prefix)}
    unused = {name for name in names.values() if is_within(name, *architecture.unused, *architecture.markers)}
    unused -= {*links, *state}
    used = {key: entries[key] for key, name in names.items() if name not in unused}
    checkpoint = rearranged(dataclasses.replace(checkpoint, entries=used), [], names)
    is_original = any(key in links and key not in state for key in checkpoint.entries)
    return _to_model(checkpoint, links, state) if is_original else checkpoint


def in_comfyui_layout(checkpoint: Checkpoint, model: Any, is_for_comfyui: bool) -> Checkpoint:
    """Gives a denoiser its original names. `model` is the one that it came from, or None for files and state dicts."""
    if model is None and "_diffusers_version" in (checkpoint.config or {}):
        with contextlib.suppress(NoModel):
            model = meta_model(checkpoint.config)
    if model is None:
        return _to_file(checkpoint, FLUX_1.links(checkpoint.entries)) if is_flux(checkpoint.entries) else checkpoint
    state = model.state_dict()
    if not (architecture := architecture_of(model, state)) or not state.keys() <= checkpoint.entries.keys():
        return checkpoint
    if architecture.comfyui_also_needs and is_for_comfyui:
        raise ValueError(
            f"ComfyUI needs this model's {architecture.comfyui_also_needs} in the same file, and diffusers keeps them "
            "apart. Quantize its original checkpoint instead, or pass reader='other' (--reader)"
        )
    entries = {key: entry for key, entry in checkpoint.entries.items() if not _is_fused_copy(key, state)}
    markers = [key for key, switch in architecture.markers.items() if model.config.get(switch)]
    entries |= {key: Entry.of(torch.zeros(0), key) for key in markers}
    if architecture.comfyui_tensors:
        entries |= {key: Entry.of(each, key) for key, each in architecture.comfyui_tensors(model.config).items()}
    header = {"config": json.dumps({"transformer": architecture.comfyui_config})} if architecture.comfyui_config else {}
    links = architecture.links(entries)
    layers = {key: [_layer(link.names[0], model)] for key, link in links.items() if entries[link.names[0]].recipe}
    checkpoint = dataclasses.replace(checkpoint, entries=entries, metadata=checkpoint.metadata | header, layers=layers)
    return _to_file(checkpoint, links)


def _is_fused_copy(key: str, state: dict[str, Tensor]) -> bool:
    """Tells whether `fuse_qkv_projections` made this tensor of layers that are still there."""
    attention, _, layer = key.rpartition(".")[0].rpartition(".")
    return layer in FUSED_PROJECTIONS and all(
        f"{attention}.{each}.weight" in state for each in FUSED_PROJECTIONS[layer]
    )


def _to_model(checkpoint: Checkpoint, links: dict[str, Link], state: dict[str, Tensor]) -> Checkpoint:
    """Follows the links. Where a part is missing, the others stay as they are, and the load reports them."""

    def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        link, pieces = links[next(iter(tensors))], list(tensors.values())
        if link.expert is None:
            whole = link.in_model_order(_joined(pieces))
        else:
            whole = torch.cat([torch.stack(pieces[part :: link.parts]) for part in range(link.parts)], dim=1)
        whole = whole.reshape(state[link.names[0]].shape) if link.shape else whole
        parts = whole.split([len(state[name]) for name in link.names]) if len(link.names) > 1 else [whole]
        return {name: part.mT if link.is_transposed else part for name, part in zip(link.names, parts, strict=True)}

    present = {key: link for key, link in links.items() if key in checkpoint.entries}
    steps = []
    for names, keys in _converted_together(present).items():
        link = links[keys[0]]
        if len(keys) == link.parts * (1 if link.expert is None else len(state[names[0]])):
            steps.append(Step(keys, convert))
    return rearranged(checkpoint, steps, {key: link.names[0] for key, link in present.items() if link.is_renaming})


def _to_file(checkpoint: Checkpoint, links: dict[str, Link]) -> Checkpoint:
    """Follows the links the other way."""

    def convert(keys: list[str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        link = links[keys[0]]
        whole = link.in_file_order(_joined(list(tensors.values())))
        whole = whole.mT if link.is_transposed else whole.reshape(link.shape) if link.shape else whole
        if link.expert is not None and isinstance(whole, Float8Tensor) and whole._layout.transposed:
            whole = stored_the_other_way(whole)
        matrices = [whole] if link.expert is None else whole.unbind()
        return dict(zip(keys, (part for matrix in matrices for part in matrix.chunk(link.parts)), strict=True))

    steps = [Step([*names], functools.partial(convert, keys)) for names, keys in _converted_together(links).items()]
    return rearranged(checkpoint, steps, {link.names[0]: key for key, link in links.items() if link.is_renaming})


def _converted_together(links: dict[str, Link]) -> dict[tuple[str, ...], list[str]]:
    """Returns the file's keys for each group of the model's tensors, expert by expert and part by part."""
    groups = collections.defaultdict(list)
    for key, link in sorted(links.items(), key=lambda item: (item[1].expert or 0, item[1].part)):
        if not link.is_renaming:
            groups[link.names].append(key)
    return groups


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]
