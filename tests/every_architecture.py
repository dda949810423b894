"""A tiny model of each of transformers' architectures, whichever release is installed."""

import copy
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

_SIZES = {
    r"(\w+_)?(intermediate|ffn|ffn_hidden|ff)_(size|dim)(_mlp)?|d_ff|\w+_lora_rank|\w+_(in|out)put_dim": 32,
    r"(\w+_)?hidden_(size|dim)|d_model|hidden_sizes|(\w+_)?embed_dim|adapter_(in|out|input)_(size|dim)|conv_output_size": 64,
    r"(\w+_)?vocab_size(_\w+)?": 64,
    r"(num|n|moe_num)_(\w+_)?experts": 4,
    r"num_experts_per_tok|top_k_experts|moe_topk|moe_k": 2,
    r"(\w+_)?(num|n)_(attention_|key_value_|kv_)?heads|encoder_attention_heads": 2,
    r"n_group|topk_group|(en|de)coder_sparse_step": 1,
    r"first_k_dense_replace|num_dense_layers|\w+_token_id|num_kv_shared_layers|moe_layer_start_index": 0,
}
_DEPTH = re.compile(r"(num_(hidden_|decoder_)?|n_|encoder_|decoder_)layers|depth")
# What the configs' defaults leave open, or switch off.
_GIVEN = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32, "head_dim": 32}
_GIVEN |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_GIVEN |= {"mlp_layer_types": ["sparse"] * 2, "layer_types": ["full_attention"] * 2}
# These put the experts into the two layers that are kept.
_FORCED = {"mlp_only_layers": [], "moe_layers": [0, 1], "layers_block_type": ["full_attention", "moe"]}
_FORCED |= {"index_layers": [1], "index_num_heads": 1, "kv_source_layers": [0, 1]}
_NO_INDEXER = {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2}
_CHANGES = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [6, 6, 4]}}},
    "hunyuan_v1_moe": {"num_experts": 4},
    "qwen4_exp_text": _NO_INDEXER,
    "qwen4_exp": {"text_config": _NO_INDEXER},
}
_TASKS = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_CAUSAL_LM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL")


def _has_experts(model_type):
    folder = Path(transformers.__file__).parent / "models" / configuration_auto.model_type_to_module_name(model_type)
    sources = (file.read_text("utf-8") for file in folder.glob("modeling_*.py"))
    return any(re.search(r"^class \w*Experts\(", source, re.MULTILINE) for source in sources)


_CLASSES = {
    model_type: name
    for task in reversed(_TASKS)
    for model_type, name in getattr(modeling_auto, f"{task}_MAPPING_NAMES").items()
}
MIXTURES = sorted(name for name in _CLASSES if not re.search("_(vision|audio)", name) and _has_experts(name))


def _shrink(config):
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value)
        elif key in _FORCED:
            value = _FORCED[key]
        elif key in _GIVEN and not value:
            value = _GIVEN[key]
        elif isinstance(value, list | tuple) and len(value) == depth:
            value = value[-2:]
        elif type(value) is int and _DEPTH.fullmatch(key):
            value = min(value, 2)
        if size := [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)]:
            if isinstance(value, list | tuple):
                value = [min(each, size[0]) for each in value]
            elif type(value) is int:
                value = min(value, size[0])
        vars(config)[key] = value
    return config


def _without_later_layers(fields):
    inner = {key: _without_later_layers(value) for key, value in fields.items() if isinstance(value, dict)}
    return {key: value for key, value in (fields | inner).items() if key != "per_layer_config"}


def build(model_type, class_name=None):
    cls = getattr(transformers, class_name or _CLASSES[model_type])
    config = _shrink(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_CHANGES.get(model_type, {}))))
    config = type(config).from_dict(_without_later_layers(config.to_dict()))  # which derives other sizes again
    config = config if cls.config_class is type(config) else config.get_text_config()
    with torch.device("meta"):
        assert sum(each.numel() for each in cls(config).parameters()) < 5e7, "it has a size that was not shrunk"
    torch.manual_seed(0)
    return cls(config).eval()
