"""transformers' mixtures take the fused path by themselves, and give what their dequantized twins give."""

import copy
import json
import pickle

import pytest
import torch
from architectures import dequantized, transformers
from served_architectures import build
from support import assert_equal, relative_error, run_python
from torch.utils._python_dispatch import TorchDispatchMode

import float8
from float8 import Float8Tensor, Recipe

WEIGHTS_ONLY = Recipe(activations="none")
# The operator that each family's experts end in. Llama 4 multiplies all of them, and has no implementations.
OPERATORS = {"qwen3_moe": "_mixture", "mixtral": "_mixture", "deepseek_v3": "_mixture", "nemotron_h": "_mixture"}
OPERATORS |= {"qwen3_vl_moe": "_mixture", "gpt_oss": "_weighted_sum", "llama4": "linear"}


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def implementation(model):
    return experts_of(model).config._experts_implementation


def only_experts(module, name):
    """Then both twins route the tokens alike."""
    return name.endswith(".experts")


def logits(model, tokens=12):
    with torch.no_grad():
        return model(torch.arange(3, 3 + tokens, device=model.device)[None], use_cache=False).logits


@pytest.mark.parametrize("family", OPERATORS)
@pytest.mark.parametrize("granularity", ["row", "block"])
def test_each_family_eager_and_compiled(device, fresh_compiler, family, granularity):
    model = build(family).to(device, torch.bfloat16)
    float8.quantize_(model, Recipe(granularity, "none"), only_experts)
    assert isinstance(experts_of(model).down_proj, Float8Tensor)
    twin = dequantized(model).float()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits(model)
    assert f"float8::{OPERATORS[family]}" in {event.name for event in profile.events()}

    # The layer alone, since in 16 bits a whole model's router may break a tie otherwise.
    layer, dense_layer = experts_of(model), experts_of(twin)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for tokens in 1, 9:
        x = torch.randn(tokens * (3 if family == "llama4" else 1), 128).to(device, torch.bfloat16)
        weights, ids = torch.rand(tokens, 3, device=device).topk(2)
        routing = () if family == "llama4" else (ids, weights)
        with torch.no_grad():
            assert relative_error(layer(x, *routing), dense_layer(x.float(), *routing)) < 0.01
            assert_equal(compiled(x, *routing), layer(x, *routing))


@pytest.mark.parametrize("family", OPERATORS)
def test_each_whole_model_in_float32(fresh_compiler, family):
    model = build(family)
    float8.quantize_(model, WEIGHTS_ONLY)
    expected = logits(dequantized(model))
    assert relative_error(logits(model), expected) < 1e-5
    if family in ("qwen3_moe", "gpt_oss"):
        model.compile(backend="aot_eager", fullgraph=True)
        assert relative_error(logits(model), expected) < 1e-5


@pytest.mark.gpu
def test_generate_with_a_static_cache(fresh_compiler):
    model = build("mixtral").to("cuda", torch.bfloat16)
    float8.quantize_(model)
    torch._dynamo.utils.counters.clear()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.arange(3, 9, device="cuda")[None]
    static, eager = model.generate(prompt, cache_implementation="static", **options), model.generate(prompt, **options)
    assert relative_error(static.logits[1], eager.logits[1]) < 0.05
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]


def test_every_way_to_fp8_takes_it_and_no_file_names_it(tmp_path):
    model = build("qwen3_moe")
    default = implementation(model)
    model.save_pretrained(tmp_path / "dense")
    float8.quantize_(model)
    model.save_pretrained(tmp_path / "fp8")
    float8.load_(filled := build("qwen3_moe"), tmp_path / "fp8")
    loader = transformers.AutoModelForCausalLM.from_pretrained
    others = float8.from_pretrained(tmp_path / "fp8"), loader(tmp_path / "fp8"), filled, copy.deepcopy(model)
    others += (loader(tmp_path / "dense", quantization_config=float8.Float8Config()),)
    assert {implementation(each) for each in (model, *others)} == {"float8"}
    assert not [key for key in json.loads((tmp_path / "fp8/config.json").read_text()) if "implementation" in key]
    float8.dequantize_(model)
    assert implementation(model) == default


def test_a_pickle_runs_in_a_new_process(tmp_path):
    float8.quantize_(model := build("mixtral"))
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    program = f"import pickle, torch; m = pickle.load(open({str(tmp_path / 'model')!r}, 'rb')).requires_grad_(False)\n"
    program += "print(m(torch.arange(3, 15)[None]).logits.argmax(-1).tolist())"
    assert run_python(program) == str(logits(model).argmax(-1).tolist())


def test_a_users_own_choice_stays():
    model = build("qwen3_moe", experts_implementation="eager")
    float8.quantize_(model)
    assert implementation(model) == "eager"
    float8.dequantize_(model)
    assert implementation(model) == "eager"


def test_a_dense_model_that_shares_the_config_still_runs():
    model = build("mixtral")
    expected, twin = logits(model), type(model)(model.config)
    twin.load_state_dict(model.state_dict())
    float8.quantize_(model)
    assert relative_error(logits(twin.eval()), expected) < 1e-5


def test_a_gradient_passes_frozen_experts_without_a_dense_stack(device):
    class LargestDense(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.itemsize > 1:
                self.size = max(self.size, result.numel())
            return result

    float8.quantize_(model := build("mixtral").to(device), WEIGHTS_ONLY)
    layers = experts_of(model), experts_of(dequantized(model))
    x, (weights, ids) = torch.randn(5, 128, device=device), torch.rand(5, 11, device=device).topk(2)
    inputs = x.requires_grad_(), weights.requires_grad_()
    with LargestDense() as largest:
        actual = torch.autograd.grad(layers[0](x, ids, weights).square().sum(), inputs)
    expected = torch.autograd.grad(layers[1](x, ids, weights).square().sum(), inputs)
    assert max(map(relative_error, actual, expected)) < 1e-4
    assert largest.size < layers[0].down_proj.numel() / 4


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_names_only_lasting_operators(strict):
    float8.quantize_(model := build("mixtral").bfloat16(), WEIGHTS_ONLY)
    weights, ids = torch.rand(5, 3).topk(2)
    layer, inputs = experts_of(model), (torch.randn(5, 128).bfloat16(), ids, weights)
    with torch.no_grad():
        program = torch.export.export(layer, inputs, strict=strict)
        assert relative_error(program.module()(*inputs), layer(*inputs)) < 0.01
    assert "float8._" not in program.graph_module.code
