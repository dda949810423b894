"""Tencent's denoisers."""

from float8.names.denoisers.common import (
    ADDED_QKV,
    FC,
    FINAL_LAYER,
    IN_AND_OUT,
    LAST_MODULATION,
    NUMBERED_MLP,
    QK_NORMS,
    QKV,
    TWO_LAYERS,
)
from float8.names.denoisers.flux import FLUX
from float8.names.tables import Architecture, Architectures, within

# ComfyUI gives Hunyuan's models the names of FLUX.1, from which Tencent's differ.
_HUNYUAN_REFINER = {
    **within("attn", "self_attn", {"to_q to_k to_v": "qkv", "to_out.0": "proj"}),
    **within("ff", "mlp", NUMBERED_MLP),
    "norm_out.linear": "adaLN_modulation.1",
}
_REFINERS = "context_embedder.token_refiner.refiner_blocks.*", "txt_in.individual_token_refiner.blocks.*"
_HUNYUAN = FLUX | {
    **within("time_*.timestep_embedder", "time_in", IN_AND_OUT),
    **within("time_*.timestep_embedder_r", "time_r_in", IN_AND_OUT),
    **within("time_*.guidance_embedder", "guidance_in", IN_AND_OUT),
    **within("context_embedder.time_text_embed.timestep_embedder", "txt_in.t_embedder", IN_AND_OUT),
    **within("context_embedder.time_text_embed.text_embedder", "txt_in.c_embedder", IN_AND_OUT),
    "context_embedder.proj_in": "txt_in.input_embedder",
    **within(*_REFINERS, _HUNYUAN_REFINER),
    **within("context_embedder_2", "byt5_in", {"norm": "layernorm", "linear_*": "fc*"}),
    **within("image_embedder", "vision_in.proj", {"norm_in": "0", "linear_1": "1", "linear_2": "3", "norm_out": "4"}),
    "cond_type_embed": "cond_type_embedding",
}
_TENCENT_DOUBLE = {
    QKV: "img_attn_qkv",
    ADDED_QKV: "txt_attn_qkv",
    "attn.norm_*": "img_attn_*_norm",
    "attn.norm_added_q": "txt_attn_q_norm",
    "attn.norm_added_k": "txt_attn_k_norm",
    "attn.to_out.0": "img_attn_proj",
    "attn.to_add_out": "txt_attn_proj",
    "norm1.linear": "img_mod.linear",
    "norm1_context.linear": "txt_mod.linear",
    **within("ff", "img_mlp", FC),
    **within("ff_context", "txt_mlp", FC),
}
_TENCENT_REFINER = {QKV: "self_attn_qkv", "attn.to_out.0": "self_attn_proj", **within("ff", "mlp", FC)}
_TENCENT = {
    **within("time_*.timestep_embedder", "time_in.mlp", TWO_LAYERS),
    **within("time_*.timestep_embedder_r", "time_r_in.mlp", TWO_LAYERS),
    **within("time_*.guidance_embedder", "guidance_in.mlp", TWO_LAYERS),
    **within("context_embedder.time_text_embed.timestep_embedder", "txt_in.t_embedder.mlp", TWO_LAYERS),
    "context_embedder.time_text_embed.text_embedder": "txt_in.c_embedder",
    **within(*_REFINERS, _TENCENT_REFINER),
    **within("transformer_blocks.*", "double_blocks.*", _TENCENT_DOUBLE),
    **within("single_transformer_blocks.*.attn", "single_blocks.*", QK_NORMS),
    "single_transformer_blocks.*.norm.linear": "single_blocks.*.modulation.linear",
}
_TENCENT_UNJOINED = {
    **within("transformer_blocks.*.attn", "double_blocks.*", {"to_*": "img_attn_*", "add_*_proj": "txt_attn_*"}),
    **within("single_transformer_blocks.*", "single_blocks.*", {"attn.to_*": "linear1_*", "proj_mlp": "linear1_mlp"}),
    "single_transformer_blocks.*.proj_out": "single_blocks.*.linear2.fc",
}
_HUNYUAN_MODELS = Architecture(_HUNYUAN, (_TENCENT, _TENCENT_UNJOINED), LAST_MODULATION)
_HUNYUAN_DIT_BLOCK = {
    **within("attn1", "attn1", {"to_q to_k to_v": "Wqkv", "to_out.0": "out_proj", **QK_NORMS}),
    **within("attn2", "attn2", {"to_q": "q_proj", "to_k to_v": "kv_proj", "to_out.0": "out_proj", **QK_NORMS}),
    **within("ff", "mlp", FC),
    "norm1.norm": "norm1",
    "norm1.linear": "default_modulation.1",
    "norm2": "norm3",
    "norm3": "norm2",
}
_HUNYUAN_DIT = {
    "pos_embed.proj": "x_embedder.proj",
    "time_extra_emb.*": "*",
    **within("time_extra_emb.timestep_embedder", "t_embedder.mlp", TWO_LAYERS),
    **within("time_extra_emb.extra_embedder", "extra_embedder", TWO_LAYERS),
    **within("text_embedder", "mlp_t5", TWO_LAYERS),
    **within("blocks.*", "blocks.*", _HUNYUAN_DIT_BLOCK),
    **FINAL_LAYER,
}


ARCHITECTURES: Architectures = {
    "HunyuanDiT2DModel": Architecture(_HUNYUAN_DIT, swapped=LAST_MODULATION),
    "HunyuanImageTransformer2DModel": _HUNYUAN_MODELS,
    "HunyuanVideo15Transformer3DModel": _HUNYUAN_MODELS,
    "HunyuanVideoTransformer3DModel": _HUNYUAN_MODELS,
}
