"""Stability's UNets, and SD3."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from float8.names.denoisers.common import (
    ADDED_QKV,
    FC,
    FINAL_LAYER,
    LAST_MODULATION,
    TWO_LAYERS,
    is_module,
    numbered,
)
from float8.names.tables import Architecture, Architectures, Table, within

_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
_RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
_VIDEO_RESNET = {f"spatial_res_block.{own}": original for own, original in _RESNET.items()}
_VIDEO_RESNET |= within("temporal_res_block", "time_stack", _RESNET)
_VIDEO_ATTENTION = {
    "temporal_transformer_blocks": "time_stack",
    **within("time_pos_embed", "time_pos_embed", TWO_LAYERS),
}
_UNET_ENDS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    **within("time_embedding", "time_embed", TWO_LAYERS),
    **within("add_embedding", "label_emb.0", TWO_LAYERS),
    **within("class_embedding", "label_emb", {"linear_1": "0.0", "linear_2": "0.2"}),
}


def _unet(keys: Collection[str], config: Mapping[str, Any]) -> Architecture:
    """Stable Diffusion numbers its blocks straight through, and what is in each."""
    inside = {"resnets": _RESNET | _VIDEO_RESNET, "attentions": _VIDEO_ATTENTION, "downsamplers": {"conv": "op"}}

    def block(original: str, *parts: str) -> Table:
        table: Table = {}
        for position, part in enumerate(part for part in parts if is_module(part, keys)):
            table |= within(part, f"{original}.{position}", inside.get(part.split(".")[-2], {}))
        return table

    table = _UNET_ENDS | block("middle_block", "mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1")
    inputs, outputs = itertools.count(1), itertools.count()
    for down in numbered("down_blocks", keys):
        for part in numbered(f"{down}.resnets", keys):
            table |= block(f"input_blocks.{next(inputs)}", part, part.replace("resnets", "attentions"))
        for part in numbered(f"{down}.downsamplers", keys):
            table |= block(f"input_blocks.{next(inputs)}", part)
    for up in numbered("up_blocks", keys):
        for part in (resnets := numbered(f"{up}.resnets", keys)):
            sampler_if_last = [f"{up}.upsamplers.0"] if part == resnets[-1] else []
            attention = part.replace("resnets", "attentions")
            table |= block(f"output_blocks.{next(outputs)}", part, attention, *sampler_if_last)
    return Architecture(table)


# ComfyUI splits the original's in_proj, but not its scales.
_CASCADE_ATTENTION = "*_blocks.*.*.attention", "*_blocks.*.*.attention.attn"
_CASCADE = within(*_CASCADE_ATTENTION, {"to_out.0": "out_proj"})
_CASCADE_RELEASE = within(
    *_CASCADE_ATTENTION, {f"to_q.{x} to_k.{x} to_v.{x}": f"in_proj_{x}" for x in ("weight", "bias")}
)


def _cascade(keys: Collection[str], config: Mapping[str, Any]) -> Architecture:
    is_prior = is_module("clip_txt_mapper", keys)
    return Architecture(
        _CASCADE if is_prior else _CASCADE | {"clip_txt_pooled_mapper": "clip_mapper"}, (_CASCADE_RELEASE,)
    )


_SD3_ATTENTION = {"to_q to_k to_v": "qkv", "norm_q": "ln_q", "norm_k": "ln_k", "to_out.0": "proj"}
_SD3_BLOCK = {
    **within("attn", "x_block.attn", _SD3_ATTENTION),
    **within("attn2", "x_block.attn2", _SD3_ATTENTION),
    **within("ff", "x_block.mlp", FC),
    "norm1.linear": "x_block.adaLN_modulation.1",
    ADDED_QKV: "context_block.attn.qkv",
    "attn.norm_added_*": "context_block.attn.ln_*",
    "attn.to_add_out": "context_block.attn.proj",
    **within("ff_context", "context_block.mlp", FC),
    "norm1_context.linear": "context_block.adaLN_modulation.1",
}
_SD3 = {
    "pos_embed.proj": "x_embedder.proj",
    "pos_embed.pos_embed": "pos_embed",
    **within("time_text_embed.timestep_embedder", "t_embedder.mlp", TWO_LAYERS),
    **within("time_text_embed.text_embedder", "y_embedder.mlp", TWO_LAYERS),
    **within("transformer_blocks.*", "joint_blocks.*", _SD3_BLOCK),
    **FINAL_LAYER,
}


def _sd3(keys: Collection[str], config: Mapping[str, Any]) -> Architecture:
    """The text ends in the last block, which therefore has a last modulation too."""
    last = numbered("transformer_blocks", keys)[-1]
    return Architecture(_SD3, swapped=(*LAST_MODULATION, f"{last}.norm1_context.linear"))


ARCHITECTURES: Architectures = {
    "SD3Transformer2DModel": _sd3,
    "StableCascadeUNet": _cascade,
    "UNet2DConditionModel": _unet,
    "UNetSpatioTemporalConditionModel": _unet,
}
