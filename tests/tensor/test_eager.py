"""A call that is like a weight's last ones takes a short cut. Whatever differs must be noticed."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, weight
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from float8.kernels import dispatch


@pytest.fixture
def layer(device):
    x, w, bias = torch.randn(2, 3, 64, device=device), weight(64, 64, device=device), torch.randn(64, device=device)
    x, w, bias = x.bfloat16(), w.bfloat16(), bias.bfloat16()
    with torch.no_grad():
        for _ in range(3):
            F.linear(x, w, bias)
        yield x, w, bias


def test_a_repeat_is_not_planned_again(layer, monkeypatch):
    x, w, bias = layer
    expected = F.linear(x.neg(), w.clone(), bias)
    monkeypatch.setattr(dispatch, "plan", None)
    assert_equal(F.linear(x.neg(), w, bias), expected)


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


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_results_are_ordinary_tensors(layer, mode):
    with mode():
        results = [F.linear(*layer) for _ in range(4)]
    assert {(y.is_inference(), y.is_contiguous(), y._base) for y in results} == {
        (mode is torch.inference_mode, True, None)
    }
    assert len({y.data_ptr() for y in results}) == 4
