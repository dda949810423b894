"""Denoisers of sound."""

from collections.abc import Collection, Mapping
from typing import Any

from float8.names.denoisers.common import QK_NORMS, TWO_LAYERS
from float8.names.tables import Architecture, Architectures, Table, within

_STABLE_AUDIO_ENDS = {"time_proj": "timestep_features", "proj_*": "transformer.project_*"}
_SELF_ATTENTION = {"to_q to_k to_v": "to_qkv", "to_out.0": "to_out"}
_GAMMA_AND_BETA = {"weight": "gamma", "bias": "beta"}
_STABLE_AUDIO_BLOCK = {
    **within("attn1", "self_attn", _SELF_ATTENTION),
    **within("attn2", "cross_attn", {"to_k to_v": "to_kv", "to_out.0": "to_out"}),
    "ff.net": "ff.ff",
    **within("norm1", "pre_norm", _GAMMA_AND_BETA),
    **within("norm2", "cross_attend_norm", _GAMMA_AND_BETA),
    **within("norm3", "ff_norm", _GAMMA_AND_BETA),
}
_STABLE_AUDIO = _STABLE_AUDIO_ENDS | {
    "timestep_proj": "to_timestep_embed",
    "global_proj": "to_global_embed",
    "cross_attention_proj": "to_cond_embed",
    **within("transformer_blocks.*", "transformer.layers.*", _STABLE_AUDIO_BLOCK),
}

_STABLE_AUDIO_3 = {
    "proj_*": "transformer.project_*",
    **{name: f"transformer.{name}" for name in ("memory_tokens", "rotary_pos_emb", "global_cond_embedder")},
    **within("transformer_blocks.*", "transformer.layers.*", {"ff.proj_in": "ff.ff.0.proj", "ff.proj_out": "ff.ff.2"}),
}

_MUSIC_BLOCK = {
    **within("attn", "self_attn", _SELF_ATTENTION),
    "ff_in": "ff.ff.0.proj",
    "ff_out": "ff.ff.2",
    **within("norm1", "pre_norm", _GAMMA_AND_BETA),
    **within("norm2", "ff_norm", _GAMMA_AND_BETA),
}
_MUSIC = _STABLE_AUDIO_ENDS | {
    **within("time_embed", "to_timestep_embed", TWO_LAYERS),
    **within("transformer_blocks.*", "transformer.layers.*", _MUSIC_BLOCK),
}

_ACE_STEP = {
    "proj_*_conv": "proj_*.1",
    **within("layers.*.*_attn", "layers.*.*_attn", {"to_*": "*_proj", "to_out.0": "o_proj", **QK_NORMS}),
}


def _under(module: str, table: Table) -> Table:
    """Puts the original names inside `module`, for a file that holds a larger model around the denoiser."""
    return {own: f"{module}.{original}" for own, original in (table | {"*": "*"}).items()}


def _stable_audio_3(keys: Collection[str], config: Mapping[str, Any]) -> Architecture:
    """With differential attention, the original has q, k, v, q2 and k2, and diffusers has q, q2, k, k2 and v."""
    padding = {"prompt_padding_embedding": "conditioner.conditioners.prompt.padding_embedding"}
    is_differential = config["use_differential_attention"]
    return Architecture(
        _under("model.model", _STABLE_AUDIO_3) | padding,
        (_STABLE_AUDIO_3,),
        orders={"transformer_blocks.*.self_attn.to_qkv": (0, 3, 1, 4, 2)} if is_differential else {},
        unused=("conditioner", "pretransform"),
        comfyui_also_needs="conditioners",
    )


ARCHITECTURES: Architectures = {
    "AceStepTransformer1DModel": Architecture(
        _under("decoder", _ACE_STEP),
        (_ACE_STEP,),
        unused=("encoder", "tokenizer", "detokenizer", "null_condition_emb"),
        comfyui_also_needs="encoders",
    ),
    "MiniMaxMusic3Transformer1DModel": Architecture(
        _under("diffusion_transformer", _MUSIC),
        unused=("cond_layer_*", "latent_conditioners", "diffusion_transformer.transformer.rotary_pos_emb"),
        comfyui_also_needs="conditioners",
    ),
    "StableAudio3DiTModel": _stable_audio_3,
    "StableAudioDiTModel": Architecture(
        _STABLE_AUDIO,
        shapes={"time_proj": (-1, 1)},
        unused=("transformer.rotary_pos_emb",),
        comfyui_also_needs="conditioners",
    ),
}
