"""torch's fused optimizers step fp8 weights as they step dense ones, on average."""

import pytest
import torch
from support import assert_same_storage, relative_error
from torch import nn

import float8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("Adam", {"amsgrad": True}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})]
)
def test_small_steps_are_kept(name, options, dtype):
    weights = [float8.quantize(torch.randn(256, 256, dtype=dtype)) for _ in range(2)]
    ours = [nn.Parameter(each) for each in (weights[0], weights[1].T, torch.zeros(64))]
    theirs = [nn.Parameter(each.detach().float() + 0) for each in ours]
    starts, gradients = [each.detach().clone() for each in theirs], [torch.randn_like(each) for each in theirs]
    states = []
    for parameters in (ours, theirs):
        optimizer = getattr(torch.optim, name)(parameters, lr=3e-3, fused=True, **options)
        for _ in range(3):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.to(parameter.dtype, copy=True)
            optimizer.step()
        states.append([value.float() for each in parameters for value in optimizer.state[each].values()])

    assert max([relative_error(*pair) for pair in zip(*states, strict=True)]) < 0.02
    for own, other, start in zip(ours, theirs, starts, strict=True):
        moved, wanted = own.detach().float() - start, other.detach() - start
        assert (moved * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.05)


def test_a_step_that_a_scaler_skips_changes_nothing():
    w = nn.Parameter(float8.quantize(torch.randn(32, 32)))
    before, optimizer, scaler = w.detach().clone(), torch.optim.AdamW([w], fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(nn.functional.linear(torch.full((32,), torch.inf), w).sum()).backward()
    scaler.step(optimizer)
    assert_same_storage(w.detach(), before)
