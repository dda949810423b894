"""Convolutions' weights in fp8."""

import copy
import pickle

import pytest
import torch
from support import GRANULARITIES, assert_equal, assert_same_storage, relative_error, weight
from torch import nn

import float8
from float8 import Float8Tensor, Recipe

CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(8, 12, 3), (2, 8, 9)),
    "2d": (lambda: nn.Conv2d(8, 12, 3, padding=1), (2, 8, 6, 6)),
    "pointwise": (lambda: nn.Conv2d(16, 12, 1), (2, 16, 6, 6)),
    "grouped": (lambda: nn.Conv2d(8, 8, 3, groups=2), (2, 8, 6, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 12, 2, stride=2), (2, 8, 3, 3)),
    "3d": (lambda: nn.Conv3d(4, 1, 3), (1, 4, 5, 5, 5)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_are_quantized_on_request(device, fresh_compiler, name):
    make, shape = CONVOLUTIONS[name]
    layer, x = make().to(device), torch.randn(shape, device=device, requires_grad=True)
    matrix = float8.quantize(layer.weight.flatten(1), Recipe(activations="none"))
    assert float8.quantize_(layer).weights[0].skipped == "convolution"
    (report,) = float8.quantize_(layer, Recipe(activations="static"), convolutions=True, input_scales={}).weights
    assert report.bytes_after == matrix.numel() + 4 * len(matrix) and 0.01 < report.error < 0.04
    assert isinstance(layer.weight, Float8Tensor) and layer.weight.qdata.shape == layer.weight.shape
    assert_same_storage(layer.weight.flatten(1), matrix)

    dense = copy.deepcopy(layer)
    float8.dequantize_(dense)
    assert_equal(dense.weight.detach().flatten(1), matrix.dequantize())
    for each in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(each(x), dense(x))
        torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (each, dense)))
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        assert relative_error(layer(x), dense(x)) < 0.01


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_copies_stay_fp8(device, granularity, mode):
    w = weight(12, 72, granularity=granularity, device=device).view(12, 8, 3, 3)
    with mode():
        for result in (
            w.clone(),
            w.half(),
            w.to(memory_format=torch.channels_last, copy=True),
            torch.empty_like(w.to("meta"), device=device).copy_(w),
            pickle.loads(pickle.dumps(w)),
            Float8Tensor(w.qdata, w.scale, w.recipe),
        ):
            assert result.shape == w.shape
            assert_same_storage(result, w)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.mT.clone(),
        lambda w: w[2:5, :, 1].clone(),
        lambda w: torch.cat([w, w], 1),
        lambda w: torch.ones(2, 3, device=w.device) @ w,
        lambda w: w.reshape(-1, 9).clone(),
        lambda w: w.add_(3),
        lambda w: (w[:, 2:].zero_(), w)[1],
        lambda w: w.copy_(torch.arange(3)),
        lambda w: (setattr(w, "data", w * 2), w)[1],
    ],
)
def test_reads_and_writes(device, use):
    w = weight(12, 72, device=device).view(12, 8, 3, 3)
    expected = use(w.dequantize())
    actual = use(w)
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= (0.05 if actual is w else 1e-6)
