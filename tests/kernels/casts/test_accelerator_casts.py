"""The casts for accelerators, against the reference's bytes."""

import math

import pytest
import torch
from planning import NoFp8Arithmetic
from support import DENSE_DTYPES, FP8_DTYPES, assert_equal, weight

from float8 import reference
from float8.kernels import casts
from float8.kernels.casts import plain
from float8.kernels.casts.problems import Quantize
from float8.tensor.matmul import linear_operands


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DENSE_DTYPES)
@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize(
    ("columns", "width"), [(1, 0), (50, 0), (4096, 0), (14336, 0), (1000, 128), (1001, 32), (70, 20)]
)
def test_cuda_quantize_gives_the_reference_bytes(dtype, fp8, columns, width):
    x = torch.randn(67, columns, device="cuda") * torch.logspace(-38, 37, 67, device="cuda")[:, None]
    x[30:40] = torch.randn(10, columns, device="cuda")
    x[30], x[31, 0], x[32, -1], x[33, 0] = 0, math.nan, -math.inf, -0.0
    x = x.to(dtype)
    stored = torch.full((1, 1), 0.013, device="cuda")
    for block, bounds, scale in [
        ((1, width), (0, math.inf), None),
        ((1, width), (0.5, 2), None),
        ((0, 0), (0, 1), stored),
    ]:
        call = Quantize(x, block, fp8, *bounds, scale)
        assert casts.QUANTIZE.explain(call).kernel == "cuda_quantize"
        actual = casts.QUANTIZE(call)
        expected = reference.quantize(x.cpu(), block, fp8, *bounds, None if scale is None else scale.cpu())
        assert_equal(actual[1], expected[1])
        assert_equal(actual[0].float(), expected[0].float())
        assert_equal(actual[0].float().nan_to_num().signbit(), expected[0].float().nan_to_num().signbit())


@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("granularity", ["row", "tensor", (3, 20), (35, 25)])
def test_torch_dequantizes_to_the_reference_values(device, fp8, dtype, granularity):
    (qdata, scale, block), _, _ = linear_operands(weight(70, 50, granularity=granularity, fp8=fp8, device=device))
    assert torch.equal(plain.dequantize(qdata, scale, block, dtype), reference.dequantize(qdata, scale, block, dtype))


@pytest.mark.parametrize("fp8", FP8_DTYPES)
def test_a_lookup_needs_no_fp8_support(monkeypatch, fp8):
    monkeypatch.setattr(plain, "_LOOKUPS_AT_ONCE", 100)
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16).view(fp8)
    with NoFp8Arithmetic():
        values = plain.look_up(codes, torch.float16)
    torch.testing.assert_close(values, codes.half(), rtol=0, atol=0, equal_nan=True)
