"""`quantize_(model, batches=...)`: the arithmetic, the way through a model, and what is refused."""

import copy
import itertools
import math
import weakref

import pytest
import torch
from architectures import build
from support import (
    DENSE_DTYPES,
    FP8_DTYPES,
    GRANULARITIES,
    assert_equal,
    assert_same_storage,
    block_shape,
    exact,
    relative_error,
)
from torch import nn

import float8
from float8 import Float8Tensor, Recipe, reference
from float8.accuracy.fitting import driver, gptq, replay
from float8.accuracy.fitting.rounding import snap_
from float8.accuracy.fitting.scale_search import search_scales
from float8.recipe import block_of


def correlated(rows, columns, device="cpu", seed=0):
    """Like a network's activations: a few directions hold most of the energy. The seed chooses which."""
    mixing = torch.randn(8, columns, generator=torch.Generator().manual_seed(seed))
    return (torch.randn(rows, 8) @ mixing + 0.3 * torch.randn(rows, columns)).to(device)


def gain(layer, batches, held_out, recipe=None):
    """Fits a Linear, and returns the error of its outputs over that of nearest rounding."""
    dense, recipe = layer.weight.detach().clone(), recipe or Recipe()
    float8.quantize_(layer, recipe, batches=batches)
    changes = (exact(w) - dense for w in (layer.weight, float8.quantize(dense, recipe)))
    fitted, nearest = ((held_out.double() @ change.T).norm() for change in changes)
    return fitted / nearest


@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_snapping_gives_the_values_of_the_cast(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()  # has every tie
    values = values[values.isfinite()].to(device)
    values = torch.cat([values, values.nextafter(values * 2), values.nextafter(values * 0)])
    assert_equal(snap_(values.clone(), dtype), reference.round_nearest(values, dtype).float())


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_each_scale_is_the_best_of_an_octave(device, granularity):
    matrix, importance = torch.randn(130, 150), torch.rand(150) ** 8
    recipe, (rows, columns) = Recipe(granularity), block_shape(granularity, matrix.shape)
    found = search_scales(matrix.to(device), importance.to(device), block_of(recipe), recipe.dtype).cpu()
    assert found.shape == float8.quantize(matrix, recipe).scale.shape
    for i, j in itertools.product({0, len(found) - 1}, {0, found.shape[1] - 1}):
        span = slice(j * columns, (j + 1) * columns)
        block = matrix[i * rows : (i + 1) * rows, span]
        scales = [found[i, j], *(block.abs().max() / 448 * 2 ** (step / 16) for step in range(16))]
        errors = [(((block / s).to(recipe.dtype).float() * s - block) ** 2 * importance[span]).sum() for s in scales]
        assert errors[0].item() == pytest.approx(min(errors[1:]).item(), rel=1e-3)


@pytest.mark.parametrize("granularity", ["row", (3, 20)])
def test_the_rounding_is_that_of_gptq_as_published(device, granularity):
    matrix, x, recipe = torch.randn(24, 300, device=device), correlated(2000, 300, device), Recipe(granularity)
    factors = gptq.factorize(damped := x.T @ x, len(x))  # leaves the Hessian damped and in its order
    ((qdata, scale),) = gptq.fit_matrices([matrix], factors, recipe)
    assert (x.square().sum(0)[factors.order].diff() > -0.1).all()

    order = factors.order.flip(0).cpu()
    upper = torch.linalg.cholesky(damped.cpu().double().flip(0, 1).inverse(), upper=True)
    scales = exact(Float8Tensor(torch.ones(24, 300).to(recipe.dtype), scale.cpu(), recipe))[:, order]
    w = matrix.cpu().double()[:, order]
    for j in range(300):
        rounded = (w[:, j] / scales[:, j]).clamp(-448, 448).to(recipe.dtype).double() * scales[:, j]
        w[:, j:] -= torch.outer((w[:, j] - rounded) / upper[j, j], upper[j, j:])
    actual = exact(Float8Tensor(qdata.cpu(), scale.cpu(), recipe))[:, order]
    # A near tie that float32 breaks the other way changes the rest of its row.
    assert torch.isclose(actual, w, rtol=1e-5, atol=1e-9).all(1).sum() >= 21


@pytest.mark.parametrize(
    ("granularity", "fp8", "dtype"),
    list(zip(GRANULARITIES, itertools.cycle(FP8_DTYPES), (*DENSE_DTYPES, torch.float64))),
)
def test_fitting_halves_the_error_on_other_inputs(device, granularity, fp8, dtype):
    layer, recipe = nn.Linear(200, 130, device=device, dtype=dtype), Recipe(granularity, "none", fp8)
    *batches, held_out = correlated(1500, 200, device).to(dtype).split(500)
    assert gain(layer, iter(batches), held_out, recipe) < 0.5
    assert type(layer.weight) is Float8Tensor and layer.weight.recipe == recipe and layer.weight.dtype == dtype
    assert layer.weight.qdata.is_contiguous() and not layer.weight.requires_grad


@pytest.mark.parametrize("rows", [64, 256, 1024])
def test_inputs_with_nothing_to_learn_do_no_harm(rows):
    assert gain(nn.Linear(256, 256), [torch.randn(rows, 256)], torch.randn(2000, 256)) < 1


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_extreme_dead_and_repeated_inputs(size):
    x = correlated(600, 64) * size
    x[:, :40], x[:, 41] = 0, x[:, 40]
    layer = nn.Linear(64, 64, bias=False)
    layer.weight.data[3] = 0
    assert gain(layer, [x[:300]], x[300:]) < 0.7
    assert not layer.weight.dequantize()[3].any()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(64, 64), nn.Linear(64, 16), nn.Linear(64, 16)

    def forward(self, x):
        x = x.clone()
        return self.q(x), self.k(x), self.v(x.mul_(torch.linspace(0, 9, 64, device=x.device)))


def test_layers_with_one_input_are_rounded_together_to_the_same_bytes(device, monkeypatch):
    model, x = Attention().to(device), correlated(400, 64, device).view(2, 200, 64)
    alone, groups, fit = copy.deepcopy(model), [], gptq.fit_matrices
    monkeypatch.setattr(gptq, "fit_matrices", lambda ms, *rest: groups.append([len(m) for m in ms]) or fit(ms, *rest))
    float8.quantize_(model, batches=[x])
    assert groups == [[64, 16], [16]]  # v's input is the same tensor, but has been written to
    monkeypatch.setattr(driver, "MOST_HESSIAN_BYTES", 1)
    float8.quantize_(alone, batches=[x])
    assert groups[2:] == [[64], [16], [16]]
    for name in "qkv":
        same = model.get_submodule(name).weight.dequantize() == alone.get_submodule(name).weight.dequantize()
        assert same.float().mean() > 0.98


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Linear(48, 48), nn.Dropout()

    def forward(self, x):
        x += self.dropout(self.layer(x.tanh()))
        return x


class Stack(nn.Module):
    def __init__(self, has_long_skips=False):
        super().__init__()
        self.blocks, self.has_long_skips = nn.ModuleList(Residual() for _ in range(5)), has_long_skips

    def forward(self, x):
        outputs = [x]
        for block in self.blocks:
            outputs.append(block(outputs[-1] + self.has_long_skips * outputs[len(outputs) // 2 - 1]))
        return outputs[-1]


@pytest.mark.parametrize("make", [Stack, lambda: Stack(True), lambda: nn.Sequential(*Stack().blocks, nn.ReLU(True))])
def test_each_block_is_fitted_to_the_quantized_blocks_before_it(device, make):
    model, x = make().to(device), correlated(300, 48, device)
    model = nn.Sequential(model)
    model.register_forward_pre_hook(lambda _, args: args[0].clone())
    expected, inputs = copy.deepcopy(model).eval(), []
    for layer in [module for module in expected.modules() if isinstance(module, nn.Linear)]:
        with layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])), torch.no_grad():
            expected(x[:200]), expected(x[200:])
        float8.quantize_(layer, batches=inputs[-2:])
    parameters = list(model.parameters())
    float8.quantize_(model, batches=[x[:200], (x[200:],)])
    for kept, actual, wanted in zip(parameters, model.parameters(), expected.parameters(), strict=True):
        assert kept is actual
        if actual.ndim == 2:
            assert_same_storage(actual, wanted)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_blocks_run_twice_a_batch_and_one_hessian_is_held_at_a_time(monkeypatch):
    model, calls, hessians, factorize = Stack(), [], [], gptq.factorize

    def watched(hessian, samples):
        assert all(earlier() is None for earlier in hessians)
        hessians.append(weakref.ref(hessian))
        return factorize(hessian, samples)

    monkeypatch.setattr(gptq, "factorize", watched)
    model.blocks[0].layer.register_forward_hook(lambda _, args, y: calls.append(len(y)))
    float8.quantize_(model, batches=[correlated(50, 48), correlated(60, 48)])
    assert calls.count(60) == 2 and len(hessians) == 5


@pytest.mark.parametrize("context", [torch.inference_mode, torch.enable_grad, lambda: torch.device("meta")])
def test_the_bytes_repeat(device, context, capsys):
    model, batches = Stack().to(device), [correlated(100, 48, device)]
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    float8.quantize_(model, batches=batches)
    with context():  # a tensor made on the default device would be useless
        float8.quantize_(twin, batches=batches)
    for ours, theirs in zip(model.blocks, twin.blocks, strict=True):
        assert_same_storage(ours.layer.weight, theirs.layer.weight)
        assert not theirs.layer.weight.qdata.is_inference()
    assert torch.equal(state, torch.get_rng_state())
    assert "5 of 5 weights fitted" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "whisper", "vit", "qwen2_moe"])
def test_real_architectures_are_fitted_without_running_blocks_again(name):
    options = {
        "t5": {"num_layers": 2},
        "whisper": {"num_hidden_layers": 2, "decoder_layers": 2},
        "vit": {"num_hidden_layers": 3, "num_labels": 100},  # two logits an image would measure mostly luck
    }
    model = build(name, **options.get(name, {"num_hidden_layers": 3}))
    main, shapes = model.main_input_name, {"pixel_values": (24, 3, 16, 16), "input_features": (24, 8, 20)}

    def batch():
        ids = torch.randint(3, 100, (24, 16))
        inputs = {main: torch.randn(shapes[main]) if main in shapes else ids}
        return inputs | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})

    with torch.no_grad():
        samples = replay.trace_blocks(model, first := batch())
        assert len(samples) >= 3
        assert replay.can_skip(model, first, samples, [replay.Span(index, index) for index in range(len(samples))])
    original, nearest, held_out = copy.deepcopy(model), copy.deepcopy(model), [batch()]
    float8.quantize_(nearest)
    report = float8.quantize_(model, batches=[batch(), batch()])
    assert all(weight.fitted for weight in report.weights if not weight.skipped)
    errors = [float8.compare(original, each, held_out, layers=False).error for each in (model, nearest)]
    assert errors[0] < errors[1]


def test_a_transposed_weight_gets_the_bytes_of_a_linear():
    conv1d, linear, x = build("gpt2").transformer.h[0].mlp.c_fc, nn.Linear(64, 256), correlated(200, 64)
    linear.weight.data = conv1d.weight.data.T.contiguous()
    for layer in (conv1d, linear):
        float8.quantize_(layer, batches=[x])
    assert_same_storage(conv1d.weight.mT, linear.weight)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_each_expert_is_fitted_to_its_own_tokens(device, name, implementation):
    model = build(name, num_local_experts=4).to(device, torch.bfloat16)
    model.set_experts_implementation(implementation)
    experts = model.model.layers[0].mlp.experts
    dense = experts.gate_up_proj.detach().clone().mT if name == "gpt_oss" else experts.gate_up_proj.detach().clone()
    counts = [150, 0, 100, 5]
    tokens = [correlated(count, 64, device, seed).bfloat16() for seed, count in enumerate(counts)]
    routes, order = torch.arange(4).repeat_interleave(torch.tensor(counts)).to(device), torch.randperm(sum(counts))
    batch = (torch.cat(tokens)[order], routes[order, None], torch.ones(sum(counts), 1).to(dense))
    report = float8.quantize_(experts, batches=[batch])

    assert {weight.fallback for weight in report.weights if not weight.skipped} == {
        "too little data reached 2 of 4 experts"
    }
    stored = experts.gate_up_proj.mT if name == "gpt_oss" else experts.gate_up_proj
    for expert in (1, 3):
        assert_same_storage(stored[expert], float8.quantize(dense[expert]))
    for expert in (0, 2):
        x, w = correlated(500, 64, device, expert), dense[expert].float()
        fitted, nearest = (
            relative_error(x @ q.dequantize(torch.float32).T, x @ w.T) for q in (stored[expert], float8.quantize(w))
        )
        assert fitted < 0.5 * nearest


def test_attention_without_modules_and_under_autocast():
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
    with torch.autocast("cpu"):
        report = float8.quantize_(layer, batches=[correlated(200, 64).view(4, 50, 64)])
    assert [weight.fitted for weight in report.weights] == [True] * 4


def test_the_report_says_what_fell_back_to_nearest():
    model = nn.Sequential(nn.Conv1d(40, 40, 1), nn.Linear(64, 64), nn.Flatten(), nn.Linear(40 * 64, 8))
    model[1].spare = nn.Linear(64, 64)
    original = copy.deepcopy(model)
    report = float8.quantize_(model, convolutions=True, batches=[torch.randn(2, 40, 64)])
    assert [line.split("%")[1].strip() for line in repr(report).splitlines()[1:-1]] == [
        "nearest: convolutions are not fitted",
        "fitted",
        *["nearest: too little data reached it"] * 2,
    ]
    assert_same_storage(model[3].weight, float8.quantize(original[3].weight))
    assert_same_storage(model[1].spare.weight, float8.quantize(original[1].spare.weight))


def test_static_scales_come_from_the_same_pass(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)).to(device)
    x = correlated(100, 64, device)
    static = {"overrides": {"2": Recipe()}, "input_scales": {"3.weight": 0.5}}
    float8.quantize_(model, Recipe("tensor", "static"), batches=x.split(50), **static)
    expected = [x.abs().max().item() / 448, model[0](x).abs().max().item() / 448, 0.5]
    assert [model[index].weight.input_scale.item() for index in (0, 1, 3)] == pytest.approx(expected, rel=1e-3)
    assert model[2].weight.input_scale is None


def test_a_failure_leaves_each_weight_whole_and_a_second_call_finishes():
    model, batches = Stack(), [correlated(100, 48)]
    expected, dense = copy.deepcopy(model), copy.deepcopy(model)
    float8.quantize_(expected, batches=batches)

    def interrupt(module, args):
        if isinstance(model.blocks[1].layer.weight, Float8Tensor):
            raise KeyboardInterrupt

    with model.blocks[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        float8.quantize_(model, batches=batches)
    assert [type(block.layer.weight) for block in model.blocks] == [Float8Tensor] * 2 + [nn.Parameter] * 3
    assert_equal(model.blocks[2:].state_dict(), dense.blocks[2:].state_dict())
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    float8.quantize_(model, batches=batches)
    assert_same_storage(model.blocks[4].layer.weight, expected.blocks[4].layer.weight)


X = torch.ones(40, 48)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": X}, "put a single one in a list"),
        ({"batches": "some text"}, "must be the model's inputs"),
        ({"batches": [X], "rounding": "stochastic"}, "do not go with"),
        ({"batches": [X, X * math.nan]}, r"NaN or inf in the input of blocks\.0\.layer\.weight"),
        ({"batches": [X, X[:, :5]]}, "cannot be multiplied"),
    ],
)
def test_bad_batches_change_nothing(arguments, message):
    model = Stack()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        float8.quantize_(model, **arguments)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_other_refusals():
    with pytest.raises(ValueError, match="weight is on the meta device"):
        float8.quantize_(nn.Linear(48, 48, device="meta"), batches=[X])
    with pytest.raises(ValueError, match="their squares overflow"):
        float8.quantize_(nn.Linear(48, 48), batches=[X * 1e30])
    model = Stack()
    model.spare = nn.Linear(48, 48)
    with pytest.raises(ValueError, match=r"no input reached spare\.weight"):
        float8.quantize_(model, Recipe(activations="static"), batches=[X])
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
