"""FLUX.1 under diffusers' names, and under its original ones, by which alone ComfyUI finds scales."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint.lazy_tensors import Checkpoint
from float8.checkpoint.rearranging import Step, rearranged

# Each original layer, and the diffusers layers that it joins along its outputs.
_OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    **{
        f"{original}_in.{layer}_layer": f"time_text_embed.{embedder}_embedder.linear_{number}"
        for original, embedder in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
        for number, layer in enumerate(("in", "out"), 1)
    },
}
_DOUBLE_BLOCK = {
    "img_mod.lin": "norm1.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE_BLOCK = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_BLOCKS = {
    "transformer_blocks": ("double_blocks", _DOUBLE_BLOCK),
    "single_transformer_blocks": ("single_blocks", _SINGLE_BLOCK),
}


def _correspondence(keys: Collection[str]) -> dict[str, list[str]]:
    """Each original key, and those of diffusers' `keys` that it joins."""

    def layers() -> Iterator[tuple[str, list[str]]]:
        yield from ((original, [name]) for original, name in _OUTSIDE_BLOCKS.items())
        blocks = (re.match(rf"({'|'.join(_BLOCKS)})\.(\d+)\.", key) for key in keys)
        for stack, index in dict.fromkeys(match.groups() for match in blocks if match):
            original_stack, table = _BLOCKS[stack]
            for original, names in table.items():
                yield f"{original_stack}.{index}.{original}", [f"{stack}.{index}.{name}" for name in names.split()]

    return {
        f"{original}.{'scale' if original.endswith('_norm') else leaf}": [f"{name}.{leaf}" for name in names]
        for original, names in layers()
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

    known = [(original, keys) for original, keys in _correspondence(state).items() if original in checkpoint.entries]
    return rearranged(checkpoint, [Step([original], functools.partial(split, keys)) for original, keys in known])


def _halves_swapped(original: str, tensor: Tensor) -> Tensor:
    """The last modulation gives its shift first in the original, and its scale first in diffusers."""
    return torch.cat(tensor.chunk(2)[::-1]) if "adaLN_modulation" in original else tensor
