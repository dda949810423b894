import copy

import pytest
import torch
from architectures import build, logits
from support import assert_equal, assert_same_storage

import float8
from float8 import Float8Config, Float8Tensor, Recipe

accelerate = pytest.importorskip("accelerate")

LAYER = "model.layers.1"


def placing(main, offloaded):
    parts = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    return dict.fromkeys(parts, 0 if main == "cuda" else main) | {LAYER: offloaded}


def quantized(name="llama", **options):
    float8.quantize_(model := build(name, num_hidden_layers=2), **options)
    return model


def assert_runs_like(model, expected, device, kind=Float8Tensor):
    """Twice, since the hooks rebuild each offloaded parameter from the one before."""
    layer, seen = model.get_submodule(f"{LAYER}.self_attn.q_proj"), []
    forward = layer._old_forward
    layer._old_forward = lambda x: (seen.append((type(layer.weight), layer.weight.device.type)), forward(x))[1]
    for _ in range(2):
        torch.testing.assert_close(logits(model).cpu(), logits(expected.to(device)).cpu(), rtol=1e-4, atol=1e-5)
    assert seen == [(kind, device)] * 2 and layer.weight.is_meta and not layer.weight.requires_grad


def test_cpu_offload(device):
    model = quantized(recipe=Recipe("block", "dynamic"))
    assert_runs_like(accelerate.cpu_offload(copy.deepcopy(model), torch.device(device)), model, device)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("route", ["Float8Config", "transformers", "float8"])
@pytest.mark.parametrize("offloaded", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
def test_from_pretrained_with_a_device_map(device, tmp_path, name, route, offloaded):
    if device == offloaded:
        pytest.skip("nothing is offloaded")
    model = build(name, num_hidden_layers=2)
    model.save_pretrained(tmp_path / "dense")
    float8.quantize_(model)
    model.save_pretrained(tmp_path / "fp8")
    options = {"device_map": placing(device, offloaded), "offload_folder": tmp_path / "offload"}
    if route == "Float8Config":
        loaded = type(model).from_pretrained(tmp_path / "dense", quantization_config=Float8Config(), **options)
    else:
        loaded = (float8 if route == "float8" else type(model)).from_pretrained(tmp_path / "fp8", **options)
    assert_runs_like(loaded, model, device)
    values = sum(parameter.numel() for parameter in model.get_submodule(LAYER).parameters())
    assert sum(file.stat().st_size for file in (tmp_path / "offload").glob("*")) < 1.1 * values

    with pytest.warns(UserWarning, match="offloaded modules"):
        loaded.save_pretrained(tmp_path / "again")
    assert_equal(logits(float8.from_pretrained(tmp_path / "again")), logits(model.cpu()))


def test_an_automatic_device_map_counts_fp8_bytes(tmp_path):
    model = build("llama", num_hidden_layers=8)
    model.save_pretrained(tmp_path)
    options = {"device_map": "sequential", "max_memory": {"cpu": model.get_memory_footprint() // 2}}
    for config, fits in ((Float8Config(), True), (None, False)):
        loaded = type(model).from_pretrained(tmp_path, quantization_config=config, **options)
        assert any(parameter.is_meta for parameter in loaded.parameters()) != fits


def test_dispatch_keeps_tied_and_untied_fp8_weights_apart(device, tmp_path):
    model = quantized("tied_llama", filter_fn=lambda module, name: True)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    mapped = torch.load(tmp_path / "state.pt", mmap=True)
    options = {"state_dict": mapped, "offload_index": {}}
    dispatched = accelerate.dispatch_model(copy.deepcopy(model), placing(device, "disk"), **options)
    assert_runs_like(dispatched, model, device)
    assert dispatched.lm_head.weight is dispatched.model.embed_tokens.weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accelerates_own_offload_folder_holds_the_dequantized_values(device, tmp_path, dtype):
    model = quantized().to(dtype)
    dispatched = accelerate.dispatch_model(copy.deepcopy(model), placing(device, "disk"), offload_dir=tmp_path)
    float8.dequantize_(model.get_submodule(LAYER))
    assert_runs_like(dispatched, model, device, torch.nn.Parameter)


@pytest.mark.parametrize("from_dense", [False, True])
def test_to_empty(device, from_dense):
    def layers():
        return torch.nn.Sequential(torch.nn.Linear(64, 200), torch.nn.Linear(200, 8))

    source = layers()
    dense = copy.deepcopy(source.state_dict())
    float8.quantize_(source, Recipe("block"))
    with accelerate.init_empty_weights():
        model = layers()
    float8.quantize_(model, Recipe("block"))
    model.to_empty(device=device).load_state_dict(dense if from_dense else source.state_dict())
    for layer, expected in zip(model, source, strict=True):
        assert_same_storage(layer.weight, expected.weight)
    x = torch.randn(3, 64, device=device)
    assert_equal(model(x), source.to(device)(x))
