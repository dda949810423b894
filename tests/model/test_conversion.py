"""`quantize_` and `dequantize_` on plain torch models."""

import copy
import gc
import math
import sys
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from support import GRANULARITIES, assert_equal, assert_same_storage, codes, relative_error, run_python
from torch import nn

import float8
from float8 import Float8Tensor, Recipe


def mlp(device="cpu", dtype=torch.float32):
    return nn.Sequential(nn.Linear(64, 160), nn.GELU(), nn.Linear(160, 48, bias=False)).to(device, dtype)


def everything(module, name):
    return True


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_weights_change_in_place_and_modules_do_not(device, granularity):
    model, recipe, x = mlp(device), Recipe(granularity), torch.randn(5, 64, device=device)
    original, modules, parameters = copy.deepcopy(model), list(model.modules()), list(model.parameters())
    float8.quantize_(model, recipe)
    assert all(new is old for new, old in zip(model.modules(), modules, strict=True))
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(original.state_dict())
    for index in (0, 2):
        assert type(model[index]) is nn.Linear and isinstance(model[index].weight, nn.Parameter)
        assert_same_storage(model[index].weight, float8.quantize(original[index].weight, recipe))
    assert [parameter.requires_grad for parameter in parameters] == [False, True, False]
    assert 0.005 < relative_error(model(x), original(x)) < 0.06


def test_the_report():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(1000, 64),
            "conv": nn.Conv2d(8, 16, 3),
            "mlp": mlp(),
            "narrow": nn.Linear(2, 64),
            "lm_head": nn.Linear(64, 9000),
        }
    ).bfloat16()
    report = float8.quantize_(model)
    assert_expected_inline(
        repr(report),
        """\
weight                   shape    before     after  error
embed.weight         1000 x 64  128.0 kB  128.0 kB  skipped: embedding
conv.weight     16 x 8 x 3 x 3    2.3 kB    2.3 kB  skipped: convolution
mlp.0.weight          160 x 64   20.5 kB   10.9 kB  2.49%
mlp.2.weight          48 x 160   15.4 kB    7.9 kB  2.51%
narrow.weight           64 x 2     256 B     256 B  skipped: would not get smaller
lm_head.weight       9000 x 64    1.2 MB    1.2 MB  skipped: output head
2 of 6 weights quantized: 1.3 MB -> 1.3 MB""",
    )
    assert report.bytes_before - report.bytes_after == (160 * 64 + 48 * 160) - 4 * (160 + 48)


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_reported_error_is_the_real_one(size):
    layer = nn.Linear(300, 200)
    layer.weight.data *= size
    before = layer.weight.detach().clone()
    (reported,) = float8.quantize_(layer).weights
    assert reported.error == pytest.approx(relative_error(layer.weight.dequantize(), before), rel=1e-4)


def test_a_zero_weight_has_no_error():
    layer = nn.Linear(64, 8)
    nn.init.zeros_(layer.weight)
    assert float8.quantize_(layer).weights[0].error == 0
    assert_equal(layer(torch.randn(64)), layer.bias)


def test_a_second_call_is_harmless():
    model = mlp()
    float8.quantize_(model)
    once = copy.deepcopy(model)
    report = float8.quantize_(model, Recipe("tensor"))
    assert [weight.skipped for weight in report.weights] == ["already fp8"] * 2
    assert report.bytes_before == report.bytes_after
    assert_same_storage(model[0].weight, once[0].weight)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_non_finite_weight_is_refused_by_name(device, value, dtype):
    model = mlp(device, dtype)
    model[2].weight.data[7, 101] = value
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"^NaN or inf in 2\.weight, .* the model is unchanged$"):
        float8.quantize_(model)
    assert all(type(parameter) is nn.Parameter and parameter.requires_grad for parameter in model.parameters())
    assert_equal(model.state_dict(), before)
    float8.quantize_(model, filter_fn=lambda module, name: name == "0")  # one that is left alone does not matter


def test_a_float64_weight_beyond_float32_is_refused_too():
    model = mlp(dtype=torch.float64)
    model[2].weight.data[0, 0] = 1e100
    with pytest.raises(ValueError, match=r"2\.weight"):
        float8.quantize_(model)
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": "row"}, "must be a float8.Recipe"),
        ({"filter_fn": ["0"]}, "filter_fn must be a function"),
        ({"seed": 1}, "no effect"),
        ({"rounding": "stochastic", "seed": 1.5}, "seed must be"),
        ({"input_scales": {"0.weight": 1.0}}, "no effect"),
        ({"recipe": Recipe(activations="static"), "input_scales": {"0.weight": 1.0}}, r"input_scales for 2\.weight"),
        ({"recipe": Recipe(activations="static"), "input_scales": {"0.weight": 1, "2.weight": 0}}, r"of 2\.weight"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        float8.quantize_(model, **arguments)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_a_state_dict_is_not_a_model():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        float8.quantize_(mlp().state_dict())


def test_static_input_scales_go_by_name():
    model = mlp()
    float8.quantize_(model, Recipe(activations="static"), input_scales={"0.weight": 0.5, "2.weight": torch.tensor(2)})
    assert [model[index].weight.input_scale.item() for index in (0, 2)] == [0.5, 2]


def test_each_weight_has_its_own_repeatable_seed():
    def twins(seed):
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        for layer in model:
            layer.weight.data = torch.linspace(-1, 1, 64 * 64).view(64, 64)
        float8.quantize_(model, rounding="stochastic", seed=seed)
        return torch.stack([codes(layer.weight) for layer in model])

    assert torch.equal(twins(1), twins(1)) and not torch.equal(twins(1), twins(2))
    assert not torch.equal(*twins(1))


def test_ties_stay_tied():
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in "abc"} | {"embed": nn.Embedding(64, 64)})
    model.b.weight, model.c.weight = model.a.weight, model.embed.weight
    report = float8.quantize_(model)
    assert [(weight.name, weight.skipped) for weight in report.weights] == [
        ("a.weight", None),
        ("c.weight", "tied to embed.weight: embedding"),
    ]
    assert isinstance(model.a.weight, Float8Tensor) and model.b.weight is model.a.weight
    float8.quantize_(model, filter_fn=everything)
    assert isinstance(model.c.weight, Float8Tensor) and model.c.weight is model.embed.weight
    float8.dequantize_(model)
    assert model.b.weight is model.a.weight and model.c.weight is model.embed.weight


def test_a_tie_through_memory_alone_is_kept():
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 64), nn.Linear(64, 64))
    model[1].weight = nn.Parameter(model[0].weight.detach().T)
    reasons = [weight.skipped for weight in float8.quantize_(model).weights]
    assert reasons == ["shares memory with 1.weight", "shares memory with 0.weight", None]


@pytest.mark.parametrize("granularity", [*GRANULARITIES, (1, 1), (1, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_weight_grows(granularity, dtype):
    model = nn.ModuleList(nn.Linear(k, n, dtype=dtype) for n in (1, 3, 64) for k in (1, 2, 4, 5, 64))
    before = [layer.weight.nbytes for layer in model]
    report = float8.quantize_(model, Recipe(granularity))
    for layer, size, reported in zip(model, before, report.weights, strict=True):
        if isinstance(layer.weight, Float8Tensor):
            assert layer.weight.qdata.nbytes + layer.weight.scale.nbytes == reported.bytes_after < size
        else:
            assert reported.skipped == "would not get smaller"


@pytest.mark.parametrize("kdim", [None, 48])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])  # torch has a fused path for inference
def test_attention(device, kdim, mode):
    attention = nn.MultiheadAttention(64, 4, kdim=kdim, vdim=kdim, batch_first=True, device=device).eval()
    report = float8.quantize_(attention)
    assert len(report.weights) == (4 if kdim else 2) and not any(weight.skipped for weight in report.weights)
    dense = copy.deepcopy(attention)
    float8.dequantize_(dense)
    query, other = torch.randn(2, 5, 64, device=device), torch.randn(2, 7, kdim or 64, device=device)
    for memory in [other] if kdim else [other, query]:
        with mode():
            torch.testing.assert_close(attention(query, memory, memory), dense(query, memory, memory))


def test_a_transformer_layer_in_inference(device):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=device).eval()
    float8.quantize_(layer)
    dense, x = copy.deepcopy(layer), torch.randn(2, 5, 64, device=device)
    float8.dequantize_(dense)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), dense(x), rtol=1e-4, atol=1e-4)


def test_dequantize_undoes_the_storage_change(device):
    model = mlp(device, torch.bfloat16)
    model[2].weight.requires_grad_(False)
    model[0].weight.note = "kept"
    float8.quantize_(model)
    expected = [model[index].weight.dequantize() for index in (0, 2)]
    float8.dequantize_(model)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert_equal([model[index].weight.detach() for index in (0, 2)], expected)
    assert [parameter.requires_grad for parameter in model.parameters()] == [True, True, False]
    assert vars(model[0].weight) == {"note": "kept"}


@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("changed_in_inference", [False, True])
def test_inference_mode(made_in_inference, changed_in_inference):
    with torch.inference_mode(made_in_inference):
        model, x = mlp(), torch.randn(3, 64)
    for change in (float8.quantize_, float8.dequantize_):
        with torch.inference_mode(changed_in_inference):
            change(model)
        assert model[0].weight.is_inference() == made_in_inference
        with torch.inference_mode(made_in_inference):
            assert model(x).requires_grad != made_in_inference


def test_a_model_that_has_been_trained_and_is_still_referred_to():
    model, x = mlp(), torch.randn(3, 64)
    model(x).sum().backward()
    pending = model(x)
    float8.quantize_(model)
    assert isinstance(model[2].weight, Float8Tensor) and model[2].weight.grad is None
    assert relative_error(model(x), pending) < 0.06


def test_a_compiled_model_uses_the_new_weights(fresh_compiler):
    model, x = mlp(), torch.randn(3, 64)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    before = compiled(x)
    float8.quantize_(compiled)
    assert_equal(compiled(x), model(x))
    assert not torch.equal(compiled(x), before)


def test_meta_lazy_and_parametrized_modules():
    model = nn.Sequential(
        nn.Linear(64, 64, device="meta"), nn.LazyLinear(64), nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    )
    first, *others = float8.quantize_(model).weights
    assert isinstance(model[0].weight, Float8Tensor) and model[0].weight.is_meta and first.error is None
    assert [weight.skipped for weight in others] == ["not the weight of a product (ParametrizationList)"] * 2


def test_old_weights_are_freed_even_if_the_parameters_are_held():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    storage = weakref.ref(model[0].weight.untyped_storage())
    gc.disable()
    try:
        float8.quantize_(model)
        assert storage() is None
    finally:
        gc.enable()
    assert optimizer.param_groups[0]["params"][0] is model[0].weight


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_extra_memory_stays_under_one_layer_and_64_mb():
    extra, saved = run_python(
        """
        import re, torch, float8
        def megabytes(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="meta") for _ in range(12)))
        for parameter in model.bfloat16().to_empty(device="cpu").parameters():
            parameter.data.fill_(1)
        before = megabytes("VmRSS")
        float8.quantize_(model)
        print(megabytes("VmHWM") - before, before - megabytes("VmRSS"))
        """
    ).split()
    assert float(extra) < 32 + 64
    assert float(saved) > 12 * 16 - 64


@pytest.mark.gpu
def test_extra_gpu_memory_stays_under_one_layer_and_64_mb():
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(12)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    float8.quantize_(model)
    assert torch.cuda.max_memory_allocated() - before < (32 + 64) * 2**20
    assert before - torch.cuda.memory_allocated() > 12 * 15 * 2**20
