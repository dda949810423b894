"""What diffusers' layers are called by each model's own code, and so in ComfyUI's files and in most LoRAs.

A table maps an original layer to the diffusers layers that it joins along its outputs. # is a block's number.
"""

import itertools
import re
from collections.abc import Collection, Iterator

from torch import nn

from float8.model.selection import is_a

Table = dict[str, str]


def _within(original: str, own: str, table: Table) -> Table:
    return {f"{original}.{key}": " ".join(f"{own}.{name}" for name in names.split()) for key, names in table.items()}


_QKV, _ADDED_QKV = "attn.to_q attn.to_k attn.to_v", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_FINAL_LAYER = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}

_FLUX_ENDS = {"img_in": "x_embedder", "txt_in": "context_embedder", **_FINAL_LAYER}
_FLUX_EMBEDDERS = {
    f"{original}_in.{layer}_layer": f"{embedder}_embedder.linear_{number}"
    for original, embedder in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
    for number, layer in enumerate(("in", "out"), 1)
}
_FLUX_DOUBLE_ATTENTION = {
    "img_attn.qkv": _QKV,
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.qkv": _ADDED_QKV,
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "txt_attn.proj": "attn.to_add_out",
}
_FLUX_SINGLE_NORMS = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}

_FLUX_DOUBLE = _FLUX_DOUBLE_ATTENTION | {
    "img_mod.lin": "norm1.linear",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_FLUX_SINGLE = _FLUX_SINGLE_NORMS | {
    "modulation.lin": "norm.linear",
    "linear1": f"{_QKV} proj_mlp",
    "linear2": "proj_out",
}
FLUX = {
    **_FLUX_ENDS,
    **{original: f"time_text_embed.{name}" for original, name in _FLUX_EMBEDDERS.items()},
    **_within("double_blocks.#", "transformer_blocks.#", _FLUX_DOUBLE),
    **_within("single_blocks.#", "single_transformer_blocks.#", _FLUX_SINGLE),
}
# XLabs' trainer keeps its adapters in each block's processor.
_XLABS_DOUBLE = {
    "qkv_lora1": _QKV,
    "proj_lora1": "attn.to_out.0",
    "qkv_lora2": _ADDED_QKV,
    "proj_lora2": "attn.to_add_out",
}
_XLABS = {
    **_within("double_blocks.#.processor", "transformer_blocks.#", _XLABS_DOUBLE),
    **_within("single_blocks.#.processor", "single_transformer_blocks.#", {"qkv_lora": _QKV, "proj_lora": "proj_out"}),
}

_FLUX2_DOUBLE = _FLUX_DOUBLE_ATTENTION | {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_FLUX2_SINGLE = _FLUX_SINGLE_NORMS | {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
_FLUX2_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
_FLUX2 = {
    **_FLUX_ENDS,
    **{original: f"time_guidance_embed.{name}" for original, name in _FLUX_EMBEDDERS.items()},
    **{f"{name}.lin": f"{name}.linear" for name in _FLUX2_MODULATIONS},
    **_within("double_blocks.#", "transformer_blocks.#", _FLUX2_DOUBLE),
    **_within("single_blocks.#", "single_transformer_blocks.#", _FLUX2_SINGLE),
}

_SD3_ATTENTION = {"qkv": "to_q to_k to_v", "ln_q": "norm_q", "ln_k": "norm_k", "proj": "to_out.0"}
_SD3_BLOCK = {
    **_within("x_block.attn", "attn", _SD3_ATTENTION),
    **_within("x_block.attn2", "attn2", _SD3_ATTENTION),
    "x_block.adaLN_modulation.1": "norm1.linear",
    "x_block.mlp.fc1": "ff.net.0.proj",
    "x_block.mlp.fc2": "ff.net.2",
    "context_block.attn.qkv": _ADDED_QKV,
    "context_block.attn.ln_q": "attn.norm_added_q",
    "context_block.attn.ln_k": "attn.norm_added_k",
    "context_block.attn.proj": "attn.to_add_out",
    "context_block.adaLN_modulation.1": "norm1_context.linear",
    "context_block.mlp.fc1": "ff_context.net.0.proj",
    "context_block.mlp.fc2": "ff_context.net.2",
}
_TWO_LAYERS = {"0": "linear_1", "2": "linear_2"}
_SD3 = {
    **_FINAL_LAYER,
    "x_embedder.proj": "pos_embed.proj",
    **_within("t_embedder.mlp", "time_text_embed.timestep_embedder", _TWO_LAYERS),
    **_within("y_embedder.mlp", "time_text_embed.text_embedder", _TWO_LAYERS),
    **_within("joint_blocks.#", "transformer_blocks.#", _SD3_BLOCK),
}

_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_WAN_ATTENTION |= {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_WAN_BLOCK = {
    **_within("self_attn", "attn1", _WAN_ATTENTION),
    **_within("cross_attn", "attn2", _WAN_ATTENTION),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
}
_WAN_IMAGE_EMBEDDER = {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"}
_WAN = {
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
    "time_projection.1": "condition_embedder.time_proj",
    **_within("time_embedding", "condition_embedder.time_embedder", _TWO_LAYERS),
    **_within("text_embedding", "condition_embedder.text_embedder", _TWO_LAYERS),
    **_within("img_emb.proj", "condition_embedder.image_embedder", _WAN_IMAGE_EMBEDDER),
    **_within("blocks.#", "blocks.#", _WAN_BLOCK),
    **_within("vace_blocks.#", "vace_blocks.#", _WAN_BLOCK | {"before_proj": "proj_in", "after_proj": "proj_out"}),
}

_LTX_TIME = ("linear", "emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2")
_LTX = {
    "patchify_proj": "proj_in",
    **{f"adaln_single.{name}": f"time_embed.{name}" for name in _LTX_TIME},
    **{
        f"transformer_blocks.#.{attention}.{each}_norm": f"transformer_blocks.#.{attention}.norm_{each}"
        for attention, each in itertools.product(("attn1", "attn2"), "qk")
    },
}

_RESNET = {"in_layers.0": "norm1", "in_layers.2": "conv1", "out_layers.0": "norm2", "out_layers.3": "conv2"}
_RESNET |= {"emb_layers.1": "time_emb_proj", "skip_connection": "conv_shortcut"}


def _unet(layers: Collection[str]) -> Table:
    """Stable Diffusion numbers its blocks straight through, and what is in each."""

    def block(original: str, *parts: str) -> Table:
        table: Table = {}
        present = [(part, inside) for part in parts if (inside := _inside(part, layers))]
        for position, (part, inside) in enumerate(present):
            renamed = _RESNET if ".resnets." in part else {"op": "conv"} if ".downsamplers." in part else inside
            table |= _within(f"{original}.{position}", part, renamed)
        return table

    table = {"input_blocks.0.0": "conv_in", "out.0": "conv_norm_out", "out.2": "conv_out"}
    table |= _within("time_embed", "time_embedding", _TWO_LAYERS) | _within("label_emb.0", "add_embedding", _TWO_LAYERS)
    table |= block("middle_block", "mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1")
    inputs, outputs = itertools.count(1), itertools.count()
    for down in _numbered("down_blocks", layers):
        for resnet in _numbered(f"{down}.resnets", layers):
            table |= block(f"input_blocks.{next(inputs)}", resnet, resnet.replace("resnets", "attentions"))
        for sampler in _numbered(f"{down}.downsamplers", layers):
            table |= block(f"input_blocks.{next(inputs)}", sampler)
    for up in _numbered("up_blocks", layers):
        for resnet in (resnets := list(_numbered(f"{up}.resnets", layers))):
            sampler_if_last = [f"{up}.upsamplers.0"] if resnet == resnets[-1] else []
            attention = resnet.replace("resnets", "attentions")
            table |= block(f"output_blocks.{next(outputs)}", resnet, attention, *sampler_if_last)
    return table


def _inside(module: str, layers: Collection[str]) -> Table:
    return {name: name for layer in layers if (name := layer.removeprefix(f"{module}.")) != layer}


def _numbered(module: str, layers: Collection[str]) -> Iterator[str]:
    return itertools.takewhile(lambda name: _inside(name, layers), (f"{module}.{i}" for i in itertools.count()))


_TABLES = {
    "FluxTransformer2DModel": FLUX | _XLABS,
    "Flux2Transformer2DModel": _FLUX2,
    "SD3Transformer2DModel": _SD3,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
    "LTXVideoTransformer3DModel": _LTX,
}


def joined_layers(table: Table, layers: Collection[str]) -> dict[str, list[str]]:
    """Each original layer whose parts are all among diffusers' `layers`, and those parts."""
    numbers = dict.fromkeys(match[1] for layer in layers if (match := re.match(r"\w+\.(\d+)\.", layer)))
    found = {
        original.replace("#", number): names.replace("#", number).split()
        for original, names in table.items()
        for number in (numbers if "#" in original else [""])
    }
    return {original: names for original, names in found.items() if all(name in layers for name in names)}


def original_layers(model: nn.Module, layers: Collection[str]) -> dict[str, list[str]]:
    """`joined_layers` for the model's architecture. Layers that kept their names, as Qwen-Image's, are absent."""
    if is_a(model, "UNet2DConditionModel"):
        return joined_layers(_unet(layers), layers)
    return joined_layers(next((table for name, table in _TABLES.items() if is_a(model, name)), {}), layers)
