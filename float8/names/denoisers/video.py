"""Denoisers of video that belong to no larger family."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from float8.names.denoisers.common import FC, IN_AND_OUT, LAST_MODULATION, QK_NORMS, TWO_LAYERS, is_module
from float8.names.tables import Architecture, Architectures, within

_LTX = {
    "proj_in": "patchify_proj",
    "time_embed": "adaln_single",
    **within("transformer_blocks.*.*", "transformer_blocks.*.*", QK_NORMS),
}
_LTX2 = _LTX | {
    "audio_proj_in": "audio_patchify_proj",
    "audio_time_embed": "audio_adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "audio_prompt_adaln": "audio_prompt_adaln_single",
    "av_cross_attn_*_scale_shift": "av_ca_*_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
    "transformer_blocks.*.*_a2v_cross_attn_scale_shift_table": "transformer_blocks.*.scale_shift_table_a2v_ca_*",
}

_MOCHI_BLOCK = {
    "attn1.to_q attn1.to_k attn1.to_v": "attn.qkv_x",
    "attn1.add_q_proj attn1.add_k_proj attn1.add_v_proj": "attn.qkv_y",
    **within("attn1", "attn", {"norm_*": "*_norm_x", "to_out.0": "proj_x", "to_add_out": "proj_y"}),
    "attn1.norm_added_*": "attn.*_norm_y",
    "norm1.linear": "mod_x",
    "norm1_context.linear": "mod_y",
    "norm1_context.linear_1": "mod_y",
    **within("ff", "mlp_x", {"net.0.proj": "w1", "net.2": "w2"}),
    **within("ff_context", "mlp_y", {"net.0.proj": "w1", "net.2": "w2"}),
}
_MOCHI = {
    "patch_embed": "x_embedder",
    **within("time_embed.timestep_embedder", "t_embedder.mlp", TWO_LAYERS),
    "time_embed.pooler": "t5_y_embedder",
    "time_embed.caption_proj": "t5_yproj",
    **within("transformer_blocks.*", "blocks.*", _MOCHI_BLOCK),
    "norm_out.linear": "final_layer.mod",
    "proj_out": "final_layer.linear",
}

_COSMOS_ENDS = {
    "patch_embed.proj": "x_embedder.proj.1",
    "time_embed.t_embedder": "t_embedder.1",
    "proj_out": "final_layer.linear",
}
_COSMOS_MLP = {"net.0.proj": "layer1", "net.2": "layer2"}
_COSMOS1_ATTENTION = {"to_*": "to_*.0", "norm_*": "to_*.1", "to_out.0": "to_out.0"}
_COSMOS1_BLOCK = {
    **within("attn1", "0.block.attn", _COSMOS1_ATTENTION),
    **within("attn2", "1.block.attn", _COSMOS1_ATTENTION),
    **within("ff", "2.block", _COSMOS_MLP),
    **{f"norm{i + 1}.linear_*": f"{i}.adaLN_modulation.*" for i in range(3)},
}
_COSMOS1 = _COSMOS_ENDS | {
    "time_embed.norm": "affline_norm",
    "learnable_pos_embed": "extra_pos_embedder",
    **within("transformer_blocks.*", "blocks.block*.blocks", _COSMOS1_BLOCK),
    "norm_out.linear_*": "final_layer.adaLN_modulation.*",
}
_COSMOS2_ATTENTION = {"to_*": "*_proj", "to_out.0": "output_proj", **QK_NORMS}
_COSMOS2_BLOCK = {
    **within("attn1", "self_attn", _COSMOS2_ATTENTION),
    **within("attn2", "cross_attn", _COSMOS2_ATTENTION),
    **within("ff", "mlp", _COSMOS_MLP),
    "norm1.linear_*": "adaln_modulation_self_attn.*",
    "norm2.linear_*": "adaln_modulation_cross_attn.*",
    "norm3.linear_*": "adaln_modulation_mlp.*",
}
_COSMOS2 = _COSMOS_ENDS | {
    "time_embed.norm": "t_embedding_norm",
    **within("transformer_blocks.*", "blocks.*", _COSMOS2_BLOCK),
    "norm_out.linear_*": "final_layer.adaln_modulation.*",
}
_EXTRA_STATES = ["*." * depth + "_extra_state" for depth in range(1, 9)]  # Transformer Engine leaves these in layers.


def _cosmos(keys: Collection[str], config: Mapping[str, Any]) -> Architecture:
    """One class runs both generations, and only the first learned its positions."""
    table = _COSMOS1 if is_module("learnable_pos_embed", keys) else _COSMOS2
    return Architecture(table, unused=("logvar", "pos_embedder", "accum_*", "llm_adapter", *_EXTRA_STATES))


_COGVIDEO_ATTENTION = {"attn1.to_*": "*", "attn1.to_out.0": "attn_out", "attn1.norm_*": "norm_*"}
_COGVIDEO = {
    "*_embedding.linear_*": "*_embedding_linear_*",
    **within(
        "transformer_blocks.*", "blocks.*", _COGVIDEO_ATTENTION | {"ff.net.0.proj": "ff_proj", "ff.net.2": "ff_out"}
    ),
}

_KANDINSKY_BLOCK = {
    "attn": "self_attention",
    **within("feed_forward", "feed_forward", {"net.0.proj": "in_layer", "net.2": "out_layer"}),
}
_KANDINSKY6 = {
    "audio_out_layer": "audio_outLayer",
    **within("*_time_embeddings.timestep_embedder", "*_time_embeddings", IN_AND_OUT),
    **within("*_text_transformer_blocks.*", "*_text_transformer_blocks.*", _KANDINSKY_BLOCK),
    "visual_transformer_blocks": "visual_blocks",
    **within("visual_transformer_blocks.*.*_dec_block", "visual_blocks.*.*T", _KANDINSKY_BLOCK),
}

_H3_BLOCK = {
    **within("attn", "attn", {"to_q to_k to_v": "qkv_proj", "to_out.0": "out_proj", **QK_NORMS}),
    **within("ff", "mlp", FC),
}
_H3 = {
    "proj_in": "video_patch_proj",
    "audio_proj_in": "audio_patch_proj",
    "context_embedder": "condition_proj",
    **within("time_embedder", "time_embedder", {"linear_1": "proj_in", "linear_2": "proj_out"}),
    **within("token_refiner.refiner_blocks.*", "token_refiner.blocks.*", _H3_BLOCK),
    **within("transformer_blocks.*", "blocks.*", _H3_BLOCK),
    **within("norm_out", "final_layer", {"linear": "adaln_proj.linear"}),
    "proj_out": "final_layer.video_out",
    "audio_proj_out": "final_layer.audio_out",
}
_H3_GATES = ("transformer_blocks.*.ff.net.0.proj", "token_refiner.refiner_blocks.*.ff.net.0.proj")


def _h3_frequencies(config: Mapping[str, Any]) -> dict[str, Tensor]:
    count = config["rope_freq_dim"]
    return {"rope.inv_freq": 1 / config["rope_theta"] ** (torch.arange(count, dtype=torch.float32) / count)}


ARCHITECTURES: Architectures = {
    "CogVideoXTransformer3DModel": Architecture(_COGVIDEO),
    "CosmosTransformer3DModel": _cosmos,
    "Kandinsky5Transformer3DModel": Architecture({}),
    "Kandinsky6Transformer3DModel": Architecture(_KANDINSKY6),
    "LTX2VideoTransformer3DModel": Architecture(
        _LTX2, unused=("*_embeddings_connector",), comfyui_also_needs="text connectors"
    ),
    "LTXVideoTransformer3DModel": Architecture(_LTX, unused=("vae",)),
    "MiniMaxH3Transformer3DModel": Architecture(
        _H3, swapped=_H3_GATES, unused=("rope.inv_freq",), diffsynth_head_size=128, comfyui_tensors=_h3_frequencies
    ),
    "MochiTransformer3DModel": Architecture(_MOCHI, swapped=(*LAST_MODULATION, "transformer_blocks.*.*.net.0.proj")),
}
