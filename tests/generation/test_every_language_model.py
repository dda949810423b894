"""Each of transformers' causal language models gives its own logits in the graph, or goes to transformers."""

import pytest
import torch
from every_architecture import build
from language_models import WITH_LOGITS, prompts, took_a_graph
from sweeps import sample
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import float8

IN_A_GRAPH = ["gemma2", "gemma3_text", "gemma4_text", "llama4_text", "mistral", "olmo2", "qwen2", "qwen3", "qwen3_moe"]
OTHERS = ["deepseek_v3", "qwen3_next", *sample(sorted(CLASSES), 12)]


@pytest.mark.parametrize("name", dict.fromkeys(IN_A_GRAPH + OTHERS))
def test_an_architecture(name):
    options = prompts() | WITH_LOGITS | {"max_new_tokens": 5, "disable_compile": True, "eos_token_id": None}
    try:
        model = build(name, CLASSES[name])
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 10
        expected = model.generate(**options, do_sample=False)
    except Exception as error:
        if name in IN_A_GRAPH:
            raise
        pytest.skip(f"transformers does not run it at this size: {error!r:.80}")
    actual = float8.generate(model, **options, do_sample=False)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert took_a_graph(model) or name not in IN_A_GRAPH, float8.generate.explain(model)
