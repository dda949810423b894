import contextlib

import pytest
import torch
from checkpoint_support import mlp, tiny
from stored_cases import Conv1D, Experts
from support import FNUZ, relative_error
from torch import nn

import float8
from float8 import Recipe

STATIC = Recipe(activations="static")


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("make", [nn.Linear, Conv1D, Experts])
def test_a_scale_just_covers_the_largest_input(make, context):
    layer, batches = make(16, 16), [torch.randn(4, 16) for _ in range(3)]
    batches[1][2, 3] = -112.0
    with context():
        assert float8.calibrate(layer, iter(batches)) == {"weight": 0.25}
        assert float8.calibrate(layer, batches, Recipe(dtype=FNUZ))["weight"] == pytest.approx(112 / 240)


def test_each_layer_has_its_own_and_the_model_is_unchanged(device):
    model, x = mlp(dtype=torch.float32, device=device), torch.randn(32, 48, device=device)
    model.insert(2, nn.Dropout(0.5))
    scales = float8.calibrate(model, [x[:16], (x[16:],), {"input": x[:1]}])
    assert all(module.training for module in model.modules())
    wanted = {"0.weight": x.abs().max().item() / 448, "3.weight": model[:2](x).max().item() / 448}
    assert {name: scale.item() for name, scale in scales.items()} == pytest.approx(wanted, rel=1e-3)
    dense = model.eval()(x)
    float8.quantize_(model, STATIC, input_scales=scales)
    assert relative_error(model(x), dense) < 0.07


def test_attention_and_compiled_models(fresh_compiler):
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), torch.randn(2, 5, 32)
    scales = float8.calibrate(layer, [x])
    assert len(scales) == 4 and scales["self_attn.in_proj_weight"] == x.abs().max() / 448
    assert list(float8.calibrate(torch.compile(layer), [x]).values()) == list(scales.values())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_transformers_experts(implementation):
    model, inputs = tiny("mixtral"), []
    model.set_experts_implementation(implementation)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    scales = float8.calibrate(model, [{"input_ids": torch.arange(9)[None]}])
    assert len(scales) == 6 and scales["model.layers.0.mlp.experts.gate_up_proj"] == inputs[0].abs().max() / 448


def test_refusals():
    model, x = mlp(dtype=torch.float32), torch.randn(2, 48)
    with pytest.raises(ValueError, match=r"NaN or inf in the input of 0\.weight"):
        float8.calibrate(model, [x * torch.nan, x])
    with pytest.raises(TypeError, match="put a single one in a list"):
        float8.calibrate(model, x)
    model[0].spare = nn.Linear(16, 16)
    with pytest.raises(ValueError, match=r"no input reached 0\.spare\.weight"):
        float8.calibrate(model, [x])
    assert len(float8.calibrate(model, [x], filter_fn=lambda _, name: "spare" not in name)) == 2
