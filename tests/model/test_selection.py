"""Which weights `quantize_` takes in real architectures, and what that does to their outputs."""

import collections
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, build, dequantized, logits, transformers
from expecttest import assert_expected_inline
from support import assert_same_storage, relative_error
from torch import nn

import float8
from float8 import Float8Tensor


def test_what_is_left_alone():
    lines = []
    for name in ARCHITECTURES:
        with torch.device("meta"):
            weights = float8.quantize_(build(name)).weights
        skipped = collections.defaultdict(list)
        for weight in weights:
            skipped[weight.skipped].append(".".join(weight.name.removesuffix(".weight").split(".")[-2:]))
        lines.append(f"{name}: {len(skipped.pop(None))} quantized")
        lines += [f"  {reason}: {', '.join(names)}" for reason, names in skipped.items()]
    assert_expected_inline(
        "\n".join(lines),
        """\
llama: 7 quantized
  embedding: model.embed_tokens
  output head: lm_head
tied_llama: 7 quantized
  embedding: model.embed_tokens
gpt2: 4 quantized
  embedding: transformer.wte, transformer.wpe
t5: 16 quantized
  embedding: shared, SelfAttention.relative_attention_bias, SelfAttention.relative_attention_bias
vit: 6 quantized
  not the weight of a product (ViTEmbeddings): embeddings.cls_token, embeddings.position_embeddings
  convolution: patch_embeddings.projection
  output head: classifier
bert: 6 quantized
  embedding: embeddings.word_embeddings, embeddings.position_embeddings, embeddings.token_type_embeddings
  output head: transform.dense
whisper: 16 quantized
  convolution: encoder.conv1, encoder.conv2
  embedding: encoder.embed_positions, decoder.embed_tokens, decoder.embed_positions
mixtral: 6 quantized
  embedding: model.embed_tokens
  MoE router: mlp.gate
  output head: lm_head
qwen2_moe: 9 quantized
  embedding: model.embed_tokens
  MoE router: mlp.gate, mlp.shared_expert_gate
  output head: lm_head
gpt_oss: 6 quantized
  embedding: model.embed_tokens
  MoE router: mlp.router
  not the weight of a product (GptOssExperts): experts.gate_up_proj_bias, experts.down_proj_bias
  output head: lm_head""",
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_are_those_of_the_rounded_weights(device, name):
    model = build(name).to(device)
    original = logits(model)
    float8.quantize_(model)
    torch.testing.assert_close(logits(model), logits(dequantized(model)), rtol=1e-4, atol=1e-4)
    assert 0 < relative_error(logits(model), original) < 0.1


@pytest.mark.parametrize(
    ("name", "weight"),
    [("gpt2", "transformer.h.0.mlp.c_fc.weight"), ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj")],
)
def test_transposed_weights_have_a_scale_for_each_output(name, weight):
    model = build(name)
    expected = float8.quantize(model.get_parameter(weight).mT)
    float8.quantize_(model)
    assert_same_storage(model.get_parameter(weight).mT, expected)


def test_a_filter_replaces_the_default():
    model = build("mixtral")
    float8.quantize_(model, filter_fn=lambda module, name: "self_attn" not in name)
    quantized = [name for name, parameter in model.named_parameters() if isinstance(parameter, Float8Tensor)]
    assert_expected_inline(
        "\n".join(quantized),
        """\
model.embed_tokens.weight
model.layers.0.mlp.gate.weight
model.layers.0.mlp.experts.gate_up_proj
model.layers.0.mlp.experts.down_proj
lm_head.weight""",
    )
    torch.testing.assert_close(logits(model), logits(dequantized(model)))


def test_a_gate_is_a_router_only_beside_experts():
    def block(other):
        return nn.ModuleDict({"gate": nn.Linear(64, 8), other: nn.ModuleList([nn.Linear(64, 64)])})

    report = float8.quantize_(nn.ModuleList([block("experts"), block("up")]))
    assert [weight.skipped for weight in report.weights] == ["MoE router", None, None, None]


@pytest.mark.hub
def test_smollm2_stays_close_to_the_original():
    """The mean KL of the bf16 model in fp8 from the fp32 one, over 512 tokens of the FSF's GPL-3."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = Path(__file__).with_name("sample_text_gpl3.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :512]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def predictions(model):
        return model(tokens).logits[0].float().log_softmax(-1)

    expected = predictions(model)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    assert sum(weight.skipped is None for weight in float8.quantize_(model).weights) == 7 * 30
    divergence = F.kl_div(predictions(model), expected, log_target=True, reduction="batchmean")
    print(f"KL {divergence:.4f}")
    assert divergence <= 0.02
