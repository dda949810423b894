"""Merges LoRA files into a whole model."""

import collections
import ctypes
import hashlib
import os
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from float8 import reference
from float8.lora.files import Lora, Source
from float8.lora.merge import check_adapter, merge_lora
from float8.model.conversion import replace_parameter, seed_for
from float8.model.selection import Owner, is_transposed, owners_by_parameter
from float8.reference import Adapter
from float8.tensor import Float8Tensor

# What trainers put before a layer's name. The dots are underscores in kohya's files.
_PREFIXES = ("", "base_model.model.", "transformer.", "unet.", "diffusion_model.", "text_encoder.", "text_encoder_2.")
_KOHYA_PREFIXES = ("lora_unet_", "lora_transformer_", "lora_te_", "lora_te1_", "lora_te2_", "lora_")


def apply_lora_(model: nn.Module, loras: Source | Iterable[tuple[Source, float]], *, seed: int = 0) -> list[str]:
    """Merges LoRAs into the model's weights, each weight rounded once, and returns the names of those weights.

    Weights get new storage, so a state dict taken earlier still holds the base. A key that matches no weight, or any
    other fault in a file, raises before anything changes.

    Args:
        loras: (source, strength) for each LoRA, or just one source. A source is a safetensors file, a PEFT or
            diffusers folder, or a dict of tensors.
        seed: each weight's own seed comes from this and its name.
    """
    if isinstance(loras, str | os.PathLike | Mapping):
        loras = [(loras, 1.0)]
    tied = owners_by_parameter(model)
    layers = _layers_by_spelling(tied)
    adapters: dict[int, list[Adapter]] = collections.defaultdict(list)
    for source, strength in loras:
        lora = Lora(source)
        unmatched = lora.other_keys + [key for layer, keys in lora.keys.items() if layer not in layers for key in keys]
        if unmatched:
            raise ValueError(f"these keys of {lora.name} match no weight of the model: {', '.join(sorted(unmatched))}")
        for layer, (up, down, own_strength) in lora.adapters.items():
            position, *rivals = sorted(layers[layer])
            if rivals:
                names = " or ".join(tied[each][0].name for each in (position, *rivals))
                raise ValueError(f"{layer} of {lora.name} could mean {names}")
            adapter = _fitted(tied[position][0], (up, down, own_strength * strength), f"{layer} of {lora.name}")
            adapters[position].append(adapter)

    for position in sorted(adapters):
        _merge_into(tied[position], adapters[position], seed)
    return [tied[position][0].name for position in sorted(adapters)]


def _plain_name(name: str) -> str:
    """Without the parts that torch.compile and PEFT add."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "base_layer"))


def _layers_by_spelling(tied: list[list[Owner]]) -> dict[str, set[int]]:
    """Each name that a file may use for a layer, and the positions in `tied` of the weights that it could mean."""
    exact: dict[str, set[int]] = {}
    prefixed = collections.defaultdict(set)
    for position, owners in enumerate(tied):
        for owner in owners:
            if owner.attribute == "weight" and owner.parameter.ndim >= 2:
                name = _plain_name(owner.module_name)
                exact[name] = {position}
                for spelling in [prefix + name for prefix in _PREFIXES]:
                    prefixed[spelling].add(position)
                for spelling in [prefix + name.replace(".", "_") for prefix in _KOHYA_PREFIXES]:
                    prefixed[spelling].add(position)
    return prefixed | exact


def _fitted(owner: Owner, adapter: Adapter, name: str) -> Adapter:
    """The adapter as two matrices whose product is laid out as the weight is, with a convolution's flattened."""
    weight, (up, down, strength) = owner.parameter, adapter
    if weight.is_meta:
        raise ValueError(f"{owner.name} is on the meta device, so {name} has nothing to be merged into")
    up, down = up.flatten(1), down.flatten(1)
    adapter = (down.T, up.T, strength) if is_transposed(owner) else (up, down, strength)
    check_adapter(torch.Size((len(weight), weight.shape[1:].numel())), adapter, name)
    return adapter


def _merge_into(owners: list[Owner], adapters: list[Adapter], seed: int) -> None:
    weight = owners[0].parameter
    if len(adapters) > 1:
        adapters = sorted(adapters, key=_fingerprint)  # float32 sums depend on their order
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        matrix = weight.flatten(1)
        if isinstance(matrix, Float8Tensor):
            merged: Tensor = merge_lora(matrix, adapters, seed=seed_for(_plain_name(owners[0].name), seed))
        else:
            moved = [(up.to(weight.device), down.to(weight.device), strength) for up, down, strength in adapters]
            values = matrix.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            for rows in reference.row_chunks(values):
                reference.add_adapters(values[rows], moved, rows)
            merged = values.to(weight.dtype)
        replace_parameter(owners, merged if weight.ndim == 2 else merged.view(weight.shape), weight.requires_grad)


def _fingerprint(adapter: Adapter) -> tuple:
    factors = [factor.to("cpu", torch.float32).contiguous() for factor in adapter[:2]]
    return adapter[2], *(hashlib.sha256(ctypes.string_at(each.data_ptr(), each.nbytes)).digest() for each in factors)
