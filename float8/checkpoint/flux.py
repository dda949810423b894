"""FLUX.1 under diffusers' names, and under its original ones, by which alone ComfyUI finds scales."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint.lazy_tensors import Checkpoint
from float8.checkpoint.rearranging import Step, rearranged
from float8.model.original_names import FLUX, joined_layers


def _correspondence(keys: Collection[str]) -> dict[str, list[str]]:
    """Each original key, and those of diffusers' `keys` that it joins."""
    layers = dict.fromkeys(key.rpartition(".")[0] for key in keys)
    return {
        f"{original}.{'scale' if original.endswith('_norm') else leaf}": [f"{name}.{leaf}" for name in names]
        for original, names in joined_layers(FLUX, layers).items()
        for leaf in ("weight", "bias")
        if all(f"{name}.{leaf}" in keys for name in names)
    }


def is_diffusers_flux(keys: Collection[str]) -> bool:
    known = _correspondence(keys)
    return "double_blocks.0.txt_attn.qkv.weight" in known and sum(map(len, known.values())) == len(keys)


def with_original_names(checkpoint: Checkpoint) -> Checkpoint:
    if not is_diffusers_flux(checkpoint.entries):
        return checkpoint

    def join(original: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        first, *others = tensors.values()
        return {original: torch.cat([first, *others]) if others else _halves_swapped(original, first)}

    known = _correspondence(checkpoint.entries).items()
    return rearranged(checkpoint, [Step(keys, functools.partial(join, original)) for original, keys in known])


def with_diffusers_names(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    state = model.state_dict()

    def split(keys: list[str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        ((original, tensor),) = tensors.items()
        parts = _halves_swapped(original, tensor).split([len(state[key]) for key in keys])
        return dict(zip(keys, parts, strict=True))

    known = [
        (key, keys)
        for original, keys in _correspondence(state).items()
        for key in {original, original.replace("_norm.scale", "_norm.weight")}  # as ComfyUI saves them
        if key in checkpoint.entries
    ]
    return rearranged(checkpoint, [Step([original], functools.partial(split, keys)) for original, keys in known])


def _halves_swapped(original: str, tensor: Tensor) -> Tensor:
    """The last modulation gives its shift first in the original, and its scale first in diffusers."""
    return torch.cat(tensor.chunk(2)[::-1]) if "adaLN_modulation" in original else tensor
