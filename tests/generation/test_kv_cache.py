"""`KVCache` in a plain forward, and what it stores."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from architectures import build, transformers
from language_models import CACHE, language_model, prompts
from support import ROOT, assert_equal, relative_error
from torch.utils._pytree import tree_leaves

import float8
from float8.generation.cache import StoredLayer
from float8.reference import kv_store


def tokens(count, device="cpu", size=16):
    return [torch.randn(2, 3, count, size, device=device).bfloat16() for _ in range(2)]


def filled(keys, values, pieces, window=None):
    layer = StoredLayer(window)
    for piece in zip(keys.split(pieces, 2), values.split(pieces, 2), strict=True):
        layer.update(*piece)
    return layer


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("pieces", [1, 7, 33, 150])
def test_the_bytes_do_not_depend_on_how_the_tokens_arrive(pieces, window, device):
    keys, values = tokens(400, device)
    whole, layer = filled(keys, values, 400, window), filled(keys, values, pieces, window)
    assert_equal(layer.keys, whole.keys)
    assert_equal(layer.values, whole.values)
    expected = keys[:, :, layer.first_visible :]
    assert 0 < relative_error(layer.keys, expected) < 0.03
    assert_equal(layer.keys[:, :, -32:], keys[:, :, -32:])
    if window is None:
        assert_equal(layer.values[:, :, :32], values[:, :, :32])
    else:
        assert layer.store.capacity <= window + 96


def test_appending_in_a_graph_stores_what_a_forward_stores():
    keys, values = tokens(200)
    appended, written = (kv_store.empty_store(keys, values, 128, is_rounded=True) for _ in range(2))
    kv_store.write(written, keys, values, 0)
    for position in range(200):
        kv_store.append(keys[:, :, position], values[:, :, position], appended, torch.tensor(position))
    for one, other in zip(tree_leaves(appended), tree_leaves(written), strict=True):
        assert_equal(one.float(), other.float())


def test_a_large_bias_in_the_keys_costs_nothing():
    """Qwen2.5's keys have biases of over 100 in the channels that RoPE turns slowly."""
    (keys, values), bias = tokens(320, size=64), torch.zeros(64)
    bias[[30, 31, 62, 63]] = torch.tensor([130.0, -60, 20, -110])
    keys = (keys + bias).half()
    assert relative_error(filled(keys, values.half(), 320).keys.float() - bias, keys.float() - bias) < 0.04


def test_the_memory_is_little_over_half():
    cache = float8.KVCache(transformers.LlamaConfig(num_hidden_layers=1))
    keys = torch.zeros(1, 1, 8192, 128, dtype=torch.bfloat16)
    cache.update(keys, keys, 0)
    assert 0.5 < cache.nbytes / (2 * keys.nbytes) <= 0.55


@pytest.mark.parametrize("removed", [1, 32, 150])
def test_cropping(removed):
    keys, values = tokens(300)
    (layer := filled(keys, values, 300)).crop(-removed)
    expected = filled(keys[:, :, :-removed], values[:, :, :-removed], 300)
    for each in (layer, expected):
        each.update(keys[:, :, :70], values[:, :, :70])
    assert relative_error(layer.keys, expected.keys) < (0.02 if removed > 32 else 1e-9)
    with pytest.raises(ValueError, match="a sliding window has dropped"):
        filled(keys, values, 300, window=40).crop(-150)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {}], ids=str)
@pytest.mark.parametrize("window", [None, 6])
def test_transformers_own_loops_take_it(options, window, device):
    """These few tokens all stay unrounded."""
    model, inputs = language_model("mixtral", device, sliding_window=window), prompts(device, [20])
    with_cache = model.generate(**inputs, **options, **{CACHE: float8.KVCache(model.config)})
    assert torch.equal(with_cache, model.generate(**inputs, **options))


def test_a_prompts_cache_can_be_copied_and_used_in_another_mode():
    model, ids = language_model(), prompts(lengths=[100])["input_ids"]
    with torch.inference_mode():
        model(ids[:, :99], **{CACHE: (cache := float8.KVCache(model.config))})
    first, second = (model(ids[:, 99:], **{CACHE: each}).logits for each in (copy.deepcopy(cache), cache))
    assert torch.equal(first, second) and relative_error(first, model(ids).logits[:, 99:]) < 0.1
    first.sum().backward()
    with pytest.raises(RuntimeError, match="no gradient flows through a KVCache"):
        model(ids[:, :1], **{CACHE: cache}).logits.sum().backward()


@pytest.mark.parametrize("length", [0, 99])
def test_a_pickled_cache_goes_on_as_the_original_does(length, device):
    model, ids = language_model(device=device), prompts(device, [100])["input_ids"]
    cache = float8.KVCache(model.config)
    with torch.no_grad():
        if length:
            model(ids[:, :length], **{CACHE: cache})
        restored = pickle.loads(pickle.dumps(cache))
        assert torch.equal(*(model(ids[:, length:], **{CACHE: each}).logits for each in (restored, cache)))
    assert restored.layers[0].store.rounded.keys.qdata.dtype == kv_store.FP8


def test_bad_input():
    with pytest.raises(ValueError, match="decoder-only"):
        float8.KVCache(build("t5").config)
    with pytest.raises(ValueError, match="no plain attention"):
        float8.KVCache(transformers.MambaConfig())
    cache = float8.KVCache((model := language_model()).config)
    model(**prompts(), **{CACHE: cache})
    with pytest.raises(ValueError, match="holds a batch of 3"):
        model(prompts()["input_ids"][:1], **{CACHE: cache})


@pytest.mark.hub
@torch.no_grad()
def test_smollm2_stays_close_after_1024_tokens():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", (ROOT / "tests/model/sample_text_gpl3.txt").read_text("utf-8")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :1056]
    dense, cache = transformers.DynamicCache(config=model.config), float8.KVCache(model.config)
    model(ids[:, :1024], **{CACHE: dense}, logits_to_keep=1)
    for index, layer in enumerate(dense.layers):
        cache.update(layer.keys, layer.values, index)
    expected, actual = (model(ids[:, 1024:], **{CACHE: each}).logits[0].log_softmax(-1) for each in (dense, cache))
    assert 0 < F.kl_div(actual, expected, log_target=True, reduction="batchmean") <= 0.001
