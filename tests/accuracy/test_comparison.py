"""`compare`, against figures that are worked out the long way."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from architectures import build
from expecttest import assert_expected_inline
from support import relative_error
from torch import nn

import float8
from float8 import Recipe
from float8.accuracy.comparison import Comparison, LayerHarm


def quantized(model, recipe=Recipe(), **options):  # noqa: B008
    model = copy.deepcopy(model)
    float8.quantize_(model, recipe, **options)
    return model


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(256, 128)).to(device)


def test_the_figures_are_means_over_all_positions(device):
    reference = build("llama", initializer_range=0.2).to(device)
    model, batches = quantized(reference), [torch.randint(100, shape) for shape in ((1, 5), (8, 30))]
    with torch.no_grad():
        p, q = (torch.cat([m(b.to(device)).logits.flatten(0, 1) for b in batches]).double() for m in (reference, model))
    result = float8.compare(reference, model, iter(batches))
    kl = F.kl_div(q.log_softmax(-1), p.log_softmax(-1), log_target=True, reduction="batchmean")
    assert result.kl == pytest.approx(kl.item(), rel=1e-3)
    assert result.top1 == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item()) and result.top1 < 1
    assert result.error == pytest.approx(relative_error(q, p), rel=1e-4)


def test_padding_does_not_count():
    reference, ids = build("llama", initializer_range=0.2), torch.randint(100, (1, 20))
    model, mask = quantized(reference), torch.arange(20)[None] < 6
    padded = float8.compare(reference, model, [{"input_ids": ids, "attention_mask": mask.long()}])
    assert padded.kl == pytest.approx(float8.compare(reference, model, [ids[:, :6]]).kl, rel=1e-3)


def test_any_model_has_an_error_and_neither_is_changed(device):
    reference, x = mlp(device), torch.randn(50, 64, device=device)
    model, state = quantized(copy.deepcopy(reference).bfloat16()), torch.get_rng_state()
    result = float8.compare(reference, model, [x])
    assert reference.training and model.training and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None and parameter.requires_grad for parameter in reference.parameters())
    assert not any(module._forward_hooks for module in reference.modules())
    assert result == float8.compare(reference, model, [x])
    assert result.kl is result.top1 is None
    assert result.error == pytest.approx(relative_error(model.eval()(x.bfloat16()), reference.eval()(x)), rel=1e-4)


def test_activations_as_a_server_rounds_them(device):
    reference, batches = mlp(device), [torch.randn(8, 64, device=device)]
    model, dynamic = quantized(reference), quantized(reference, Recipe(activations="dynamic"))
    weight, served = model[0].weight, float8.compare(reference, model, batches, activations="dynamic")
    assert served == float8.compare(reference, dynamic, batches)
    assert served.error > 1.2 * float8.compare(reference, model, batches, activations="none").error
    assert model[0].weight is weight and weight.recipe == Recipe()


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])
def test_a_layers_harm_is_the_kl_of_quantizing_it_alone(name):
    reference, batches = build(name, initializer_range=0.1), list(torch.randint(100, (6, 2, 30)))
    recipe = Recipe(activations="none" if name == "gpt_oss" else "dynamic")
    if name == "gpt_oss":  # a change of route is no small change
        reference = build(name, initializer_range=0.1, num_experts_per_tok=8)
    layers = float8.compare(reference, quantized(reference, recipe), batches).layers
    assert len(layers) >= 4 and [layer.harm for layer in layers] == sorted((x.harm for x in layers), reverse=True)
    for layer in layers:
        alone = quantized(reference, filter_fn=lambda *_: False, overrides={layer.name: recipe})
        assert layer.harm == pytest.approx(float8.compare(reference, alone, batches, layers=False).kl, rel=0.3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_harm_is_what_reaches_the_output(device, mode):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.quiet, self.loud, self.unused = (nn.Linear(64, 256, bias=False) for _ in range(3))

        def forward(self, x):
            return {"sum": 0.1 * self.quiet(x) + self.loud(x).relu_()}

    with mode():
        reference, batches = Branches().to(device), [torch.randn(100, 64, device=device)]
        result = float8.compare(reference, quantized(reference, Recipe(activations="dynamic")), batches)
    assert [layer.name for layer in result.layers] == ["loud.weight", "quiet.weight", "unused.weight"]
    assert math.hypot(*(layer.harm for layer in result.layers)) == pytest.approx(result.error, rel=0.2)
    assert result.layers[2].harm == 0


class Logits(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = torch.tensor(values)

    def forward(self, x):
        return {"logits": self.values}


def test_masked_classes_are_ignored_and_nan_shows():
    reference = Logits(0.0, 0.0, -math.inf)
    assert float8.compare(reference, Logits(math.log(3), 0.0, -math.inf), [0]).kl == pytest.approx(math.log(4 / 3) / 2)
    broken = float8.compare(reference, Logits(math.nan, 0.0, -math.inf), [0])
    assert math.isnan(broken.kl) and math.isnan(broken.error)


def test_the_table():
    layers = tuple(LayerHarm(f"blocks.{index}.weight", 0.001 / (index + 1)) for index in range(12))
    lines = repr(Comparison(0.01234, 0.95, 0.021, layers)).splitlines()
    assert_expected_inline(
        "\n".join([*lines[:6], lines[-1]]),
        """\
KL                   0.0123
top-1 agreement      95.00%
relative error       2.10%

most harmful layers  KL alone
blocks.0.weight      1.00e-03
and 2 more""",
    )


def test_refusals():
    reference, x = mlp(), torch.randn(2, 64)
    model, blind = quantized(reference), copy.deepcopy(reference)
    blind.register_forward_hook(lambda module, args, y: y.detach())
    for arguments, options, message in [
        ((model, model, [x]), {}, "copy the model before"),
        ((reference.state_dict(), model, [x]), {}, "two torch.nn.Modules"),
        ((reference, model, []), {}, "batches is empty"),
        ((reference, model, x), {}, "put a single one in a list"),
        ((reference, model, [x]), {"activations": "static"}, "must be 'dynamic', 'none' or None"),
        ((reference, model[:1], [x]), {}, r"has the shape \[256\], but the model's has \[512\]"),
        ((nn.Sequential(reference), model, [x]), {}, r"the reference has no 0\.weight.*layers=False"),
        ((blind, model, [x]), {}, "needs gradients.*layers=False"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            float8.compare(*arguments, **options)
    assert float8.compare(blind, model, [x], layers=False).layers == ()
