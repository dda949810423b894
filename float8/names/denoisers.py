"""What each denoiser's own code calls diffusers' layers, and so ComfyUI's files and most LoRAs do.

diffusers' converters go only from a whole original checkpoint to their own names. These tables also go back.
"""

import itertools
from collections.abc import Callable, Collection

from torch import nn

from float8.names.tables import Architecture, Table, within

_QKV, _ADDED_QKV = "attn.to_q attn.to_k attn.to_v", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_TWO_LAYERS = {"linear_1": "0", "linear_2": "2"}
_IN_AND_OUT = {"linear_1": "in_layer", "linear_2": "out_layer"}
_FC = {"net.0.proj": "fc1", "net.2": "fc2"}
_QK_NORMS = {"norm_q": "q_norm", "norm_k": "k_norm"}
_FINAL_LAYER = {"proj_out": "final_layer.linear", "norm_out.linear": "final_layer.adaLN_modulation.1"}
_LAST_MODULATION = ("norm_out.linear",)  # The original gives its shift first, and diffusers its scale.

_FLUX_DOUBLE = {
    _QKV: "img_attn.qkv",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    _ADDED_QKV: "txt_attn.qkv",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "attn.to_add_out": "txt_attn.proj",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    **within("ff", "img_mlp", {"net.0.proj": "0", "net.2": "2", "linear_in": "0", "linear_out": "2"}),
    **within("ff_context", "txt_mlp", {"net.0.proj": "0", "net.2": "2", "linear_in": "0", "linear_out": "2"}),
}
_FLUX_SINGLE = {
    f"{_QKV} proj_mlp": "linear1",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "norm.linear": "modulation.lin",
    "proj_out": "linear2",
}
_FLUX = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    **within("time_text_embed.timestep_embedder", "time_in", _IN_AND_OUT),
    **within("time_text_embed.guidance_embedder", "guidance_in", _IN_AND_OUT),
    **within("time_text_embed.text_embedder", "vector_in", _IN_AND_OUT),
    **within("transformer_blocks.*", "double_blocks.*", _FLUX_DOUBLE),
    **within("single_transformer_blocks.*", "single_blocks.*", _FLUX_SINGLE),
    **_FINAL_LAYER,
}
_XLABS = {
    **within("transformer_blocks.*", "double_blocks.*.processor", {_QKV: "qkv_lora1", _ADDED_QKV: "qkv_lora2"}),
    "transformer_blocks.*.attn.to_out.0": "double_blocks.*.processor.proj_lora1",
    "transformer_blocks.*.attn.to_add_out": "double_blocks.*.processor.proj_lora2",
    **within("single_transformer_blocks.*", "single_blocks.*.processor", {_QKV: "qkv_lora", "proj_out": "proj_lora"}),
}
FLUX = Architecture(_FLUX, (_XLABS,), _LAST_MODULATION)
_FLUX2 = _FLUX | {
    **within("time_guidance_embed.timestep_embedder", "time_in", _IN_AND_OUT),
    **within("time_guidance_embed.guidance_embedder", "guidance_in", _IN_AND_OUT),
    "double_stream_modulation_*.linear": "double_stream_modulation_*.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
    "single_transformer_blocks.*.attn.to_qkv_mlp_proj": "single_blocks.*.linear1",
    "single_transformer_blocks.*.attn.to_out": "single_blocks.*.linear2",
}

_SD3_ATTENTION = {"to_q to_k to_v": "qkv", "norm_q": "ln_q", "norm_k": "ln_k", "to_out.0": "proj"}
_SD3_BLOCK = {
    **within("attn", "x_block.attn", _SD3_ATTENTION),
    **within("attn2", "x_block.attn2", _SD3_ATTENTION),
    **within("ff", "x_block.mlp", _FC),
    "norm1.linear": "x_block.adaLN_modulation.1",
    _ADDED_QKV: "context_block.attn.qkv",
    "attn.norm_added_*": "context_block.attn.ln_*",
    "attn.to_add_out": "context_block.attn.proj",
    **within("ff_context", "context_block.mlp", _FC),
    "norm1_context.linear": "context_block.adaLN_modulation.1",
}
_SD3 = {
    "pos_embed.proj": "x_embedder.proj",
    "pos_embed.pos_embed": "pos_embed",
    **within("time_text_embed.timestep_embedder", "t_embedder.mlp", _TWO_LAYERS),
    **within("time_text_embed.text_embedder", "y_embedder.mlp", _TWO_LAYERS),
    **within("transformer_blocks.*", "joint_blocks.*", _SD3_BLOCK),
    **_FINAL_LAYER,
}


def _sd3(keys: Collection[str]) -> Architecture:
    """The text ends in the last block, which therefore has a last modulation too."""
    last = _numbered("transformer_blocks", keys)[-1]
    return Architecture(_SD3, swapped=(*_LAST_MODULATION, f"{last}.norm1_context.linear"))


_WAN_ATTENTION = {"to_*": "*", "to_out.0": "o", "add_*_proj": "*_img", "norm_added_k": "norm_k_img"}
_WAN_BLOCK = {
    **within("attn1", "self_attn", _WAN_ATTENTION),
    **within("attn2", "cross_attn", _WAN_ATTENTION),
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    "scale_shift_table": "modulation",
}
_WAN_IMAGE_EMBEDDER = {"norm1": "proj.0", "ff.net.0.proj": "proj.1", "ff.net.2": "proj.3", "norm2": "proj.4"}
_WAN = {
    "proj_out": "head.head",
    "scale_shift_table": "head.modulation",
    "condition_embedder.time_proj": "time_projection.1",
    **within("condition_embedder.time_embedder", "time_embedding", _TWO_LAYERS),
    **within("condition_embedder.text_embedder", "text_embedding", _TWO_LAYERS),
    **within("condition_embedder.image_embedder", "img_emb", _WAN_IMAGE_EMBEDDER),
    **within("blocks.*", "blocks.*", _WAN_BLOCK),
    **within("vace_blocks.*", "vace_blocks.*", _WAN_BLOCK | {"proj_in": "before_proj", "proj_out": "after_proj"}),
}

_LTX = {
    "proj_in": "patchify_proj",
    "time_embed": "adaln_single",
    **within("transformer_blocks.*.*", "transformer_blocks.*.*", _QK_NORMS),
}

_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
_RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
_UNET_ENDS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    **within("time_embedding", "time_embed", _TWO_LAYERS),
    **within("add_embedding", "label_emb.0", _TWO_LAYERS),
    **within("class_embedding", "label_emb", {"linear_1": "0.0", "linear_2": "0.2"}),
}


def _unet(keys: Collection[str]) -> Architecture:
    """Stable Diffusion numbers its blocks straight through, and what is in each."""
    inside = {"resnets": _RESNET, "downsamplers": {"conv": "op"}}

    def block(original: str, *parts: str) -> Table:
        table: Table = {}
        for position, part in enumerate(part for part in parts if _is_module(part, keys)):
            table |= within(part, f"{original}.{position}", inside.get(part.split(".")[-2], {}))
        return table

    table = _UNET_ENDS | block("middle_block", "mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1")
    inputs, outputs = itertools.count(1), itertools.count()
    for down in _numbered("down_blocks", keys):
        for part in _numbered(f"{down}.resnets", keys):
            table |= block(f"input_blocks.{next(inputs)}", part, part.replace("resnets", "attentions"))
        for part in _numbered(f"{down}.downsamplers", keys):
            table |= block(f"input_blocks.{next(inputs)}", part)
    for up in _numbered("up_blocks", keys):
        for part in (resnets := _numbered(f"{up}.resnets", keys)):
            sampler_if_last = [f"{up}.upsamplers.0"] if part == resnets[-1] else []
            attention = part.replace("resnets", "attentions")
            table |= block(f"output_blocks.{next(outputs)}", part, attention, *sampler_if_last)
    return Architecture(table)


def _is_module(name: str, keys: Collection[str]) -> bool:
    return any(key.startswith(f"{name}.") for key in keys)


def _numbered(module: str, keys: Collection[str]) -> list[str]:
    return list(itertools.takewhile(lambda name: _is_module(name, keys), (f"{module}.{i}" for i in itertools.count())))


# A function takes the model's keys, where the names depend on them.
DENOISERS: dict[str, Architecture | Callable[[Collection[str]], Architecture]] = {
    "FluxTransformer2DModel": FLUX,
    "Flux2Transformer2DModel": Architecture(_FLUX2, swapped=_LAST_MODULATION),
    "SD3Transformer2DModel": _sd3,
    "WanTransformer3DModel": Architecture(_WAN),
    "WanVACETransformer3DModel": Architecture(_WAN),
    "LTXVideoTransformer3DModel": Architecture(_LTX),
    "UNet2DConditionModel": _unet,
}


def architecture_of(model: nn.Module, keys: Collection[str]) -> Architecture | None:
    found = next((DENOISERS[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in DENOISERS), None)
    return found(keys) if callable(found) else found


def is_flux(keys: Collection[str]) -> bool:
    """Tells diffusers' FLUX.1 by its keys, for a state dict that comes without a model or a config."""
    links = FLUX.links(keys)
    return {"vector_in.in_layer.weight", "img_in.weight", "double_blocks.0.txt_attn.qkv.weight"} <= links.keys() - keys
