"""Tiny transformers models with random weights, and inputs for them."""

import copy

import pytest
import torch

import float8

transformers = pytest.importorskip("transformers")

_LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
_TEXT = _LAYERS | {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_ROUTED = _DECODER | {"num_experts_per_tok": 2}
_WHISPER = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))
}
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "tied_llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"n_positions": 32}),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 100, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1}),
    "vit": ("ViTForImageClassification", _LAYERS | {"image_size": 16, "patch_size": 4}),
    "bert": ("BertForMaskedLM", _TEXT),
    "whisper": ("WhisperForConditionalGeneration", _TEXT | _WHISPER),
    "mixtral": ("MixtralForCausalLM", _ROUTED | {"num_local_experts": 8}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        _ROUTED | {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    ),
    "gpt_oss": ("GptOssForCausalLM", _ROUTED | {"num_local_experts": 8}),  # its experts are transposed, with biases
}


def build(name, **changes):
    class_name, options = ARCHITECTURES[name]
    cls = getattr(transformers, class_name)
    return cls(cls.config_class(**options | changes)).eval()


def logits(model, tokens=7):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, 100, (1, tokens), generator=generator)
    shapes = {"pixel_values": (1, 3, 16, 16), "input_features": (1, 8, 20)}
    name = model.main_input_name
    inputs = {name: torch.randn(shapes[name], generator=generator).to(model.dtype) if name in shapes else ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    device = "cpu" if model.device.type == "meta" else model.device
    with torch.no_grad():
        return model(**{key: value.to(device) for key, value in inputs.items()}).logits


def dequantized(model):
    dense = copy.deepcopy(model)
    float8.dequantize_(dense)
    return dense
