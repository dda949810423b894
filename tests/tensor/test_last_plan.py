"""A call that is like a weight's last ones takes a short cut. Whatever differs must be noticed."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, weight
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from float8.kernels.gemm import MATMUL


@pytest.fixture
def layer(device):
    x, w, bias = torch.randn(2, 3, 64, device=device), weight(64, 64, device=device), torch.randn(64, device=device)
    x, w, bias = x.bfloat16(), w.bfloat16(), bias.bfloat16()
    with torch.no_grad():
        for _ in range(3):
            F.linear(x, w, bias)
        yield x, w, bias


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_repeat_is_not_planned_again(layer, monkeypatch, mode):
    x, w, bias = layer
    with mode():
        expected = F.linear(x.neg(), w.clone(), bias)
        F.linear(*layer)
        monkeypatch.setattr(MATMUL, "plan", None)
        assert_equal(F.linear(x.neg(), w, bias), expected)


@pytest.mark.parametrize("index", range(3), ids=["x", "weight", "bias"])
def test_whatever_comes_to_require_a_gradient_gets_one(layer, index):
    with torch.enable_grad():
        F.linear(*layer), F.linear(*layer)
        layer[index].requires_grad_()
        F.linear(*layer).sum().backward()
    assert layer[index].grad.any()


OTHER_ARGUMENTS = {
    "shape": lambda x, bias: (x.view(3, 2, 64), bias),
    "strides": lambda x, bias: (x.transpose(0, 1).contiguous().transpose(0, 1), bias),
    "alignment": lambda x, bias: (torch.cat([x.flatten()] * 2)[1 : 1 + x.numel()].view_as(x), bias),
    "a negated view": lambda x, bias: (torch._neg_view(x), bias),
    "no bias": lambda x, bias: (x, None),
    "a strided bias": lambda x, bias: (x, bias.repeat(2)[::2]),
    "a bias that broadcasts": lambda x, bias: (x, bias[:1]),
}


@pytest.mark.parametrize("name", OTHER_ARGUMENTS)
def test_other_arguments(layer, name):
    x, w, bias = layer
    x, bias = OTHER_ARGUMENTS[name](x, bias)
    assert_equal([F.linear(x, w, bias) for _ in range(4)], [F.linear(x, w.clone(), bias)] * 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: x.float(), "the input is torch.float32"),
        (lambda x, w: setattr(w.qdata, "data", w.qdata[:8]) or x, r"scale must be \[8, 1\]"),
    ],
)
def test_what_no_longer_fits_is_refused(layer, change, message):
    x, w, bias = layer
    with pytest.raises(RuntimeError, match=message):
        F.linear(change(x, w), w, bias)


def test_autocast_gradients_tangents_and_batching(layer, device):
    x, w, bias = layer
    for dtype in torch.float16, torch.bfloat16, torch.float16:
        with torch.autocast(device, dtype):
            assert {F.linear(x, w, bias).dtype for _ in range(3)} == {dtype}
    F.linear(*layer), F.linear(*layer)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x), w, bias)).tangent is not None
    assert torch.vmap(lambda x: F.linear(x, w, bias))(torch.stack([x] * 5)).shape == (5, *x.shape)
    with torch.enable_grad():
        assert F.linear(x, w.requires_grad_(), bias).requires_grad


def test_a_mode_and_the_profiler_see_the_operator(layer):
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    with Watcher():
        F.linear(*layer)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        F.linear(*layer)
    assert torch.ops.float8.linear.default in seen
    assert "float8::linear" in [event.name for event in profile.events()]


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
    TRACERS["jit"] = torch.jit.trace


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("is_repeat", [False, True])
def test_a_trace_holds_the_product(layer, tracer, is_repeat):
    x, w, bias = layer
    w = w if is_repeat else w.clone()
    traced = TRACERS[tracer](lambda x: F.linear(x, w, bias), x)
    assert "linear" in traced.code
    assert_equal(traced(x.neg()), F.linear(x.neg(), w, bias))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_results_are_ordinary_tensors(layer, mode):
    with mode():
        results = [F.linear(*layer) for _ in range(4)]
    assert {(y.is_inference(), y.is_contiguous(), y._base) for y in results} == {
        (mode is torch.inference_mode, True, None)
    }
    assert len({y.data_ptr() for y in results}) == 4
