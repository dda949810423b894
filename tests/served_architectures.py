"""Small models of the families that people serve. Their sizes are multiples of a block."""

import torch
from architectures import transformers

_TEXT = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 128, "max_position_embeddings": 256}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
_ONE = _TEXT | {"num_hidden_layers": 1, "head_dim": 32}
_TWO = _ONE | {"num_hidden_layers": 2}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 128}
_LINEAR_ATTENTION |= {f"linear_{part}_head_dim": 32 for part in ("key", "value")}
_LINEAR_ATTENTION |= {f"linear_num_{part}_heads": 4 for part in ("key", "value")}
_QWEN_VISION = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
_QWEN_VISION |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0], "patch_size": 2}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}

FAMILIES = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", _ONE | _ROUTED | {"num_experts": 3, "tie_word_embeddings": True}),
    "mixtral": ("MixtralForCausalLM", _ONE | {"num_local_experts": 11}),  # so that 10 sorts before 2
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _TEXT | _ROUTED | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc"}
        | {"kv_lora_rank": 64, "q_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32},
    ),
    "qwen3_next": ("Qwen3NextForCausalLM", _TWO | _ROUTED | _LINEAR_ATTENTION | {"num_experts": 3}),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _TWO | _ROUTED | _LINEAR_ATTENTION | {"num_experts": 3}, "vision_config": _QWEN_VISION},
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        {"text_config": _ONE | _ROUTED | {"num_experts": 3, "moe_intermediate_size": 256, "rope_parameters": _MROPE, "norm_topk_prob": True}, "vision_config": _QWEN_VISION},
    ),
    "gpt_oss": ("GptOssForCausalLM", _ONE | {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "llama4": ("Llama4ForCausalLM", _ONE | {"num_local_experts": 3, "intermediate_size_mlp": 128}),
    "jamba": (
        "JambaForCausalLM",
        _TWO | {"num_experts": 3, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 128, "mamba_d_state": 64},
    ),
    "nemotron_h": (
        "NemotronHForCausalLM",
        _TEXT | _ROUTED | {"layers_block_type": ["mamba", "attention", "moe"], "head_dim": 32, "n_routed_experts": 3, "chunk_size": 8}
        | {"mamba_num_heads": 16, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 56, "moe_shared_expert_intermediate_size": 128},
    ),
    "granite_hybrid": (
        "GraniteMoeHybridForCausalLM",
        _TWO | {"num_local_experts": 3, "shared_intermediate_size": 128, "layer_types": ["mamba", "attention"]}
        | {"mamba_n_heads": 16, "mamba_d_state": 56, "mamba_chunk_size": 8},
    ),
    "gpt_neox": ("GPTNeoXForCausalLM", _ONE),  # the hub calls its head embed_out
}  # fmt: skip


def build(family, **changes):
    class_name, options = FAMILIES[family]
    cls = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**options | changes)).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "A_log" not in name:
            parameter.data.normal_(0, 0.06)  # large enough for every layer to show in the logits
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 15)[None], use_cache=False).logits
