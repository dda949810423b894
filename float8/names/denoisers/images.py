"""Denoisers of images that belong to no larger family."""

from float8.names.denoisers.common import FC, LAST_MODULATION, QK_NORMS, TWO_LAYERS
from float8.names.tables import Architecture, Architectures, within

_PIXART_BLOCK = {
    **within("attn1", "attn", {"to_q to_k to_v": "qkv", "to_out.0": "proj"}),
    **within("attn2", "cross_attn", {"to_q": "q_linear", "to_k to_v": "kv_linear", "to_out.0": "proj"}),
    **within("ff", "mlp", FC),
}
_PIXART = {
    "pos_embed.proj": "x_embedder.proj",
    "caption_projection.linear_*": "y_embedder.y_proj.fc*",
    **within("adaln_single.emb.timestep_embedder", "t_embedder.mlp", TWO_LAYERS),
    **within("adaln_single.emb.resolution_embedder", "csize_embedder.mlp", TWO_LAYERS),
    **within("adaln_single.emb.aspect_ratio_embedder", "ar_embedder.mlp", TWO_LAYERS),
    "adaln_single.linear": "t_block.1",
    **within("transformer_blocks.*", "blocks.*", _PIXART_BLOCK),
    "proj_out": "final_layer.linear",
    "scale_shift_table": "final_layer.scale_shift_table",
}

_AURA_MLP = {"linear_*": "c_fc*", "out_projection": "c_proj"}
_AURA_DOUBLE = {
    **within("attn", "attn", {"to_*": "w2*", "to_out.0": "w2o", "add_*_proj": "w1*", "to_add_out": "w1o"}),
    **within("ff", "mlpX", _AURA_MLP),
    **within("ff_context", "mlpC", _AURA_MLP),
    "norm1.linear": "modX.1",
    "norm1_context.linear": "modC.1",
}
_AURA_SINGLE = {"attn.to_*": "attn.w1*", "attn.to_out.0": "attn.w1o", "norm1.linear": "modCX.1"}
_AURAFLOW = {
    "pos_embed.proj": "init_x_linear",
    "pos_embed.pos_embed": "positional_encoding",
    "context_embedder": "cond_seq_linear",
    **within("time_step_proj", "t_embedder.mlp", TWO_LAYERS),
    **within("joint_transformer_blocks.*", "double_layers.*", _AURA_DOUBLE),
    **within("single_transformer_blocks.*", "single_layers.*", _AURA_SINGLE | within("ff", "mlp", _AURA_MLP)),
    "norm_out.linear": "modF.1",
    "proj_out": "final_linear",
}

_LUMINA_ATTENTION = {"to_q to_k to_v": "qkv", "to_out.0": "out", **QK_NORMS}
_LUMINA_BLOCK = {
    **within("attn", "attention", _LUMINA_ATTENTION),
    "feed_forward.linear_*": "feed_forward.w*",
    "norm1": "attention_norm1",
    "norm1.norm": "attention_norm1",
    "norm1.linear": "adaLN_modulation.1",
    "norm2": "attention_norm2",
}
_LUMINA2 = {
    "time_caption_embed.caption_embedder": "cap_embedder",
    **within("time_caption_embed.timestep_embedder", "t_embedder.mlp", TWO_LAYERS),
    **within("layers.*", "layers.*", _LUMINA_BLOCK),
    **within("*_refiner.*", "*_refiner.*", _LUMINA_BLOCK),
    **within("norm_out", "final_layer", {"linear_1": "adaLN_modulation.1", "linear_2": "linear"}),
}
_Z_IMAGE = {"all_*.2-1": "*", **within("*.*.attention", "*.*.attention", _LUMINA_ATTENTION)}
_IDEOGRAM = within("layers.*.attention", "layers.*.attention", {"to_q to_k to_v": "qkv", "to_out.0": "o"})

_KREA_BLOCK = {
    **within("attn", "attn", {"to_*": "w*", "to_out.0": "wo", "to_gate": "gate"}),
    "attn.norm_*.weight": "attn.qknorm.*norm.scale",
    "ff": "mlp",
    "norm1.weight": "prenorm.scale",
    "norm2.weight": "postnorm.scale",
    "scale_shift_table": "mod.lin",
}
_KREA2 = {
    "img_in": "first",
    **within("time_embed", "tmlp", TWO_LAYERS),
    "time_mod_proj": "tproj.1",
    **within("txt_in", "txtmlp", {"norm.weight": "0.scale", "linear_1": "1", "linear_2": "3"}),
    "text_fusion": "txtfusion",
    **within("text_fusion.*_blocks.*", "txtfusion.*_blocks.*", _KREA_BLOCK),
    **within("transformer_blocks.*", "blocks.*", _KREA_BLOCK),
    **within("final_layer", "last", {"norm.weight": "norm.scale", "scale_shift_table": "modulation.lin"}),
}

_JOY_IMAGE = Architecture({}, ({"double_blocks.*.attn.*": "double_blocks.*.*"},))
_QWEN_21 = within("transformer_blocks.*.img_mlp", "transformer_blocks.*.img_mlp", {"gate_layer proj": "gate_up"})
# With it, reference images take the timestep 0.
_QWEN_MARKERS = {"__index_timestep_zero__": "zero_cond_t"}

ARCHITECTURES: Architectures = {
    "AuraFlowTransformer2DModel": Architecture(_AURAFLOW, swapped=LAST_MODULATION),
    "ErnieImageTransformer2DModel": Architecture({}),
    "HiDreamImageTransformer2DModel": Architecture({}),
    "Ideogram46Transformer2DModel": Architecture(_IDEOGRAM, unused=("layers.*.attention.comfy_attention",)),
    "Ideogram4Transformer2DModel": Architecture(_IDEOGRAM, unused=("layers.*.attention.comfy_attention",)),
    "JoyImageEditPlusTransformer3DModel": _JOY_IMAGE,
    "JoyImageEditTransformer3DModel": _JOY_IMAGE,
    "Krea2Transformer2DModel": Architecture(_KREA2, shapes={"transformer_blocks.*.scale_shift_table": (-1,)}),
    "Lumina2Transformer2DModel": Architecture(_LUMINA2, unused=("norm_final",)),
    "PixArtTransformer2DModel": Architecture(_PIXART, unused=("pos_embed", "y_embedder.y_embedding")),
    "QwenImage21Transformer2DModel": Architecture(_QWEN_21),
    "QwenImageTransformer2DModel": Architecture({}, markers=_QWEN_MARKERS),
    "ZImageTransformer2DModel": Architecture(_Z_IMAGE, unused=("norm_final",)),
}
