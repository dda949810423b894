"""FLUX.1, and the denoisers that took its names."""

from collections.abc import Collection

from float8.names.denoisers.common import ADDED_QKV, FINAL_LAYER, IN_AND_OUT, LAST_MODULATION, NUMBERED_MLP, QKV
from float8.names.tables import Architecture, Architectures, within

_FLUX_DOUBLE = {
    QKV: "img_attn.qkv",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    ADDED_QKV: "txt_attn.qkv",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "attn.to_add_out": "txt_attn.proj",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    **within("ff", "img_mlp", NUMBERED_MLP),
    **within("ff_context", "txt_mlp", NUMBERED_MLP),
}
_FLUX_SINGLE = {
    f"{QKV} proj_mlp": "linear1",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "norm.linear": "modulation.lin",
    "proj_out": "linear2",
}
FLUX = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    **within("time_text_embed.timestep_embedder", "time_in", IN_AND_OUT),
    **within("time_text_embed.guidance_embedder", "guidance_in", IN_AND_OUT),
    **within("time_text_embed.text_embedder", "vector_in", IN_AND_OUT),
    **within("transformer_blocks.*", "double_blocks.*", _FLUX_DOUBLE),
    **within("single_transformer_blocks.*", "single_blocks.*", _FLUX_SINGLE),
    **FINAL_LAYER,
}
_XLABS = {
    **within("transformer_blocks.*", "double_blocks.*.processor", {QKV: "qkv_lora1", ADDED_QKV: "qkv_lora2"}),
    "transformer_blocks.*.attn.to_out.0": "double_blocks.*.processor.proj_lora1",
    "transformer_blocks.*.attn.to_add_out": "double_blocks.*.processor.proj_lora2",
    **within("single_transformer_blocks.*", "single_blocks.*.processor", {QKV: "qkv_lora", "proj_out": "proj_lora"}),
}
FLUX_1 = Architecture(FLUX, (_XLABS,), LAST_MODULATION)
_FLUX2 = FLUX | {
    **within("time_guidance_embed.timestep_embedder", "time_in", IN_AND_OUT),
    **within("time_guidance_embed.guidance_embedder", "guidance_in", IN_AND_OUT),
    "double_stream_modulation_*.linear": "double_stream_modulation_*.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
    "single_transformer_blocks.*.attn.to_qkv_mlp_proj": "single_blocks.*.linear1",
    "single_transformer_blocks.*.attn.to_out": "single_blocks.*.linear2",
}
_CHROMA = FLUX | {
    **within("distilled_guidance_layer.layers.*", "distilled_guidance_layer.layers.*", IN_AND_OUT),
    "distilled_guidance_layer.norms.*.weight": "distilled_guidance_layer.norms.*.scale",
}
# ComfyUI takes a norm's scale under the older name for all of these but LongCat.
_LONGCAT = {own: original.replace("_norm.scale", "_norm.weight") for own, original in FLUX.items()}
_LONGCAT |= within("time_embed.timestep_embedder", "time_in", IN_AND_OUT)
_OVIS_MLP = {"net.0.proj": "up_proj gate_proj", "net.2": "down_proj"}
_OVIS = FLUX | {
    **within("timestep_embedder", "time_in", IN_AND_OUT),
    "context_embedder_norm.weight": "txt_norm.scale",
    **within("transformer_blocks.*.ff", "double_blocks.*.img_mlp", _OVIS_MLP),
    **within("transformer_blocks.*.ff_context", "double_blocks.*.txt_mlp", _OVIS_MLP),
}
_OVIS_RELEASE = {"context_embedder": "semantic_txt_in", "context_embedder_norm": "semantic_txt_norm"}


def is_flux(keys: Collection[str]) -> bool:
    """Tells diffusers' FLUX.1 by its keys, for a state dict that comes without a model or a config."""
    links = FLUX_1.links(keys)
    return {"vector_in.in_layer.weight", "img_in.weight", "double_blocks.0.txt_attn.qkv.weight"} <= links.keys() - keys


ARCHITECTURES: Architectures = {
    "ChromaTransformer2DModel": Architecture(_CHROMA),
    "Flux2Transformer2DModel": Architecture(_FLUX2, swapped=LAST_MODULATION),
    "FluxTransformer2DModel": FLUX_1,
    "LongCatImageTransformer2DModel": Architecture(_LONGCAT, (FLUX,), LAST_MODULATION),
    "OvisImageTransformer2DModel": Architecture(_OVIS, (_OVIS_RELEASE,), LAST_MODULATION),
}
