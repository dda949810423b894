"""Tiny causal language models whose tokens depend on their whole context, and ways to compare their generations."""

import inspect

import torch
from architectures import build, transformers

import float8

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
SIZES = {"num_hidden_layers": 2, "head_dim": 64, "initializer_range": 0.15}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def language_model(name="llama", device="cpu", **changes):
    changes = {"n_positions": 128, "initializer_range": 0.15} | changes if name == "gpt2" else SIZES | changes
    model = build(name, **changes).to(device)
    model.generation_config.update(disable_compile=True, eos_token_id=None, max_new_tokens=12)
    return model


def prompts(device="cpu", lengths=(9, 4, 7)):
    """They are padded on the left."""
    tokens = torch.randint(3, 64, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


def took_a_graph(model):
    return float8.generate.explain(model).startswith("a CUDA graph")


def both_ways(model, make_options=dict, **options):
    """Returns float8's result and transformers'. `make_options` gives each call objects of its own."""
    results = []
    for generate in (lambda **all_options: float8.generate(model, **all_options), model.generate):
        torch.manual_seed(3)
        results.append(generate(**options, **make_options()))
    return results


def assert_same_generation(model, make_options=dict, is_fast=True, **options):
    ours, theirs = both_ways(model, make_options, **WITH_LOGITS | options)
    assert took_a_graph(model) == is_fast, float8.generate.explain(model)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)
    return ours, theirs
