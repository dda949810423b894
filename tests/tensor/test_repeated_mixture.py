"""A mixture that is called as it was last time takes a short cut. Whatever differs must be noticed."""

import copy
import weakref

import pytest
import torch
from architectures import transformers
from support import assert_equal, weight
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import float8
from float8 import ops
from float8.integrations import experts
from float8.kernels.experts import mixture


@pytest.fixture
def layer(device):
    sizes = {"num_experts": 4, "hidden_size": 64, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(experts_implementation=experts.NAME, **sizes)
    layer = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config).to(device, torch.bfloat16)
    for parameter in layer.parameters():
        parameter.detach().normal_(0, 0.2)
    float8.quantize_(layer)
    return layer


@pytest.fixture
def inputs(layer, device):
    weights, ids = torch.rand(2, 4, device=device).topk(2)
    inputs = torch.randn(2, 64, device=device).bfloat16(), ids, weights
    with torch.no_grad():
        layer(*inputs), layer(*inputs)
        yield inputs


def as_a_first_call(layer, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):  # which sees the operator
        return copy.deepcopy(layer)(*inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_a_repeat_is_not_planned_again(layer, inputs, monkeypatch, mode):
    x, ids, weights = inputs
    expected = as_a_first_call(layer, x.neg(), 3 - ids, weights)
    with mode():
        layer(x.clone(), ids.clone(), weights)
        monkeypatch.setattr(mixture.MIXTURE, "plan", None)
        assert_equal(layer(x.neg(), 3 - ids, weights), expected)


def other_stack(old, **recipe):
    return weight(*old.shape, device=old.device, dtype=old.dtype, **recipe)


CHANGES = {
    "a write": lambda layer, name: getattr(layer, name).mul_(2),
    "new data": lambda layer, name: setattr(getattr(layer, name), "data", other_stack(getattr(layer, name))),
    "a new parameter": lambda layer, name: setattr(
        layer, name, torch.nn.Parameter(other_stack(getattr(layer, name)), requires_grad=False)
    ),
    "another recipe": lambda layer, name: setattr(
        getattr(layer, name), "data", other_stack(getattr(layer, name), activations="dynamic")
    ),
    "another function": lambda layer, name: setattr(layer, "act_fn", torch.nn.ReLU()),
    "a gate of its own": lambda layer, name: setattr(layer, experts.GATE, lambda rows: rows[:, :32]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_a_changed_layer(layer, inputs, change, name):
    before = layer(*inputs)
    CHANGES[change](layer, name)
    assert_equal([layer(*inputs) for _ in range(3)], [as_a_first_call(layer, *inputs)] * 3)
    assert not torch.equal(layer(*inputs), before)


def test_it_keeps_no_old_weight_alive(layer, inputs):
    old = weakref.ref(layer.down_proj._qdata)
    layer.down_proj.data = other_stack(layer.down_proj)
    assert old() is None


OTHER_INPUTS = {
    "shape": lambda x, ids, weights: (x[:1], ids[:1], weights[:1]),
    "strides": lambda *inputs: [each.T.contiguous().T for each in inputs],
    "alignment": lambda x, *others: (torch.cat([x.flatten()] * 2)[1 : 1 + x.numel()].view_as(x), *others),
    "a negated view": lambda x, *others: (torch._neg_view(x), *others),
    "a wider x": lambda x, *others: (x.float(), *others),
    "narrower choices": lambda x, ids, weights: (x, ids.int(), weights.bfloat16()),
    "narrower weights": lambda x, ids, weights: (x, ids, weights.bfloat16()),
}


@pytest.mark.parametrize("name", OTHER_INPUTS)
def test_other_inputs(layer, inputs, name):
    inputs = OTHER_INPUTS[name](*inputs)
    assert_equal([layer(*inputs) for _ in range(3)], [as_a_first_call(layer, *inputs)] * 3)


@pytest.mark.parametrize("index", range(4), ids=["x", "weights", "up", "down"])
def test_whatever_comes_to_require_a_gradient_gets_one(layer, inputs, index):
    tensor = (inputs[0], inputs[2], layer.gate_up_proj, layer.down_proj)[index]
    tensor.requires_grad_()
    layer(*inputs), layer(*inputs)
    with torch.enable_grad():
        assert layer(*inputs).requires_grad


def test_modes_and_the_profiler_see_an_operator(layer, inputs):
    seen = []

    def watch(self, op, types, args=(), kwargs=None):
        seen.append(op)
        return op(*args, **kwargs or {})

    for base, method in (TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__"):
        with type("Watcher", (base,), {method: watch})():
            layer(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(*inputs)
    assert {ops.mixture_of_experts, torch.ops.float8._experts.default} <= set(seen)
    assert "float8::_mixture" in [event.name for event in profile.events()]


TRACERS = {
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "before dispatch": lambda function, inputs: make_fx(function, pre_dispatch=True)(*inputs),
    "dynamo": lambda function, inputs: torch.compile(function, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_mixture(layer, inputs, tracer, fresh_compiler):
    x, ids, weights = inputs
    traced = TRACERS[tracer](lambda x, ids, weights: layer(x, ids, weights), inputs)
    assert "float8" in getattr(traced, "code", "float8")
    assert_equal(traced(x.neg(), 3 - ids, weights), layer(x.neg(), 3 - ids, weights))
