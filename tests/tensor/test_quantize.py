import math

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DENSE_DTYPES,
    E4M3,
    FP8_DTYPES,
    GRANULARITIES,
    assert_equal,
    block_shape,
    codes,
    exact,
    quick,
    weight,
)

import float8
from float8 import Float8Tensor, Recipe, reference


def quantize_block_by_block(values, granularity, fp8):
    rows, columns = block_shape(granularity, values.shape)
    largest = torch.finfo(fp8).max
    qdata = torch.empty(values.shape, dtype=fp8)
    scale = torch.empty(math.ceil(len(values) / rows), math.ceil(values.shape[1] / columns))
    for i, j in torch.ones_like(scale).nonzero().tolist():
        block = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        scale[i, j] = values[block].abs().max().float() / largest
        qdata[block] = (values[block].float() / scale[i, j]).clamp(-largest, largest).to(fp8)
    return qdata, scale


@quick
@given(
    st.sampled_from([1, 13, 50, 128, 200]),
    st.sampled_from([1, 13, 50, 128, 300]),
    st.sampled_from(GRANULARITIES),
    st.sampled_from(FP8_DTYPES),
    st.sampled_from(DENSE_DTYPES),
)
def test_bytes_and_scales_are_those_of_each_block_alone(device, n, k, granularity, fp8, dtype):
    values = torch.randn(n, k).to(dtype)
    w = float8.quantize(values.to(device), Recipe(granularity, dtype=fp8))
    qdata, scale = quantize_block_by_block(values, granularity, fp8)
    assert torch.equal(codes(w), codes(qdata))
    assert_equal(w.scale, scale)
    assert (w.shape, w.dtype, w.device.type, w.qdata.dtype) == (values.shape, dtype, device, fp8)
    assert_equal(w.dequantize(torch.float64), exact(w))
    assert_equal(w.dequantize(), exact(w).float().to(dtype))


@pytest.mark.parametrize("granularity", ["tensor", (100, 700)])
def test_blocks_may_span_chunks(device, granularity):
    values = torch.randn(1100, 1000)
    w = float8.quantize(values.to(device), Recipe(granularity))
    assert torch.equal(codes(w), codes(quantize_block_by_block(values, granularity, E4M3)[0]))
    assert_equal(w.dequantize(), exact(w).float())


@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize("dtype", DENSE_DTYPES)
def test_every_code_dequantizes_as_torch_casts_it(device, fp8, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(fp8).view(2, 128)
    w = Float8Tensor(every.to(device), torch.ones(2, 1, device=device), Recipe(dtype=fp8), dtype)
    assert_equal(w.dequantize(), every.to(dtype))
    assert_equal(reference.decode(every.to(device)), every.float())


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_each_expert_has_its_own_scales(device, granularity):
    values = torch.randn(3, 130, 50, device=device) * torch.tensor([1e-3, 1, 1e3], device=device)[:, None, None]
    w = float8.quantize(values, Recipe(granularity))
    for expert in range(3):
        assert_equal(w.dequantize()[expert], float8.quantize(values[expert], Recipe(granularity)).dequantize())


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (1e-30, torch.float32),
        (1e-30, torch.bfloat16),
        (2e-6, torch.float16),
        (3e38, torch.bfloat16),
        (65504, torch.float16),
    ],
)
def test_extreme_values_keep_their_precision(device, granularity, size, dtype):
    values = (torch.rand(130, 144).double().add(1) / 2 * size).to(device, dtype)
    values[128:] = values[3] = 0
    restored = float8.quantize(values, Recipe(granularity)).dequantize()
    torch.testing.assert_close(restored.double(), values.double(), rtol=0.09, atol=0)


@pytest.mark.parametrize("shape", [(4, 8), (0, 8), (4, 0), (0, 4, 8)])
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_zeros_and_empty_tensors(device, shape, granularity):
    w = float8.quantize(torch.zeros(shape, device=device), Recipe(granularity))
    assert_equal(w.dequantize(), torch.zeros(shape))
    assert (w.scale > 0).all()


def test_bounds_choose_the_scale_and_are_not_stored(device):
    values = torch.tensor([[0.25, -0.5], [1.0, -1000.0]], device=device)
    w = float8.quantize(values, amax_min=7.0, amax_max=14.0)
    assert w.scale.flatten().tolist() == [7 / 448, 14 / 448]
    assert w.tolist() == [[0.25, -0.5], [1.0, -14.0]]
    assert w.__tensor_flatten__() == float8.quantize(values).detach().__tensor_flatten__()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{}, {"amax_max": 1.0}, {"rounding": "stochastic"}, {"recipe": Recipe("block")}])
def test_non_finite_values_are_refused(device, bad, options):
    values = torch.randn(5, 40, device=device)
    values[3, 17] = bad
    with pytest.raises(ValueError, match="holds NaN or inf"):
        float8.quantize(values, **options)


def test_repr():
    assert_expected_inline(
        repr(weight(4, 8, dtype=torch.bfloat16)),
        """Float8Tensor(shape=[4, 8], dtype=torch.bfloat16, device='cpu', e4m3fn, granularity='row', activations='auto')""",
    )
    assert_expected_inline(
        repr(weight(4, 8, granularity="block", activations="static").T),
        """Float8Tensor(shape=[8, 4], dtype=torch.float32, device='cpu', e4m3fn, granularity='block', activations='static', transposed)""",
    )


def test_errors_name_the_cause():
    ones = torch.ones(4, 8)
    messages = []
    for attempt in (
        lambda: Recipe("column"),
        lambda: Recipe((0, 128)),
        lambda: Recipe(activations="always"),
        lambda: Recipe(dtype=torch.int8),
        lambda: Recipe(activation_cap=-1),
        lambda: float8.quantize(ones[0]),
        lambda: float8.quantize(ones.int()),
        lambda: float8.quantize(ones, "row"),
        lambda: float8.quantize(ones, amax_min=2, amax_max=1),
        lambda: float8.quantize(ones, seed=1),
        lambda: float8.quantize(ones, Recipe(activations="static")),
        lambda: float8.quantize(ones, Recipe(activations="static"), input_scale=0),
        lambda: Float8Tensor(ones.to(E4M3), torch.ones(4)),
        lambda: Float8Tensor(ones, torch.ones(4, 1)),
    ):
        with pytest.raises((ValueError, TypeError, RuntimeError)) as error:
            attempt()
        messages.append(f"{error.typename}: {error.value}")
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: granularity must be 'row', 'tensor', 'block' or two positive integers, not 'column'
ValueError: granularity must be 'row', 'tensor', 'block' or two positive integers, not (0, 128)
ValueError: activations must be one of ('auto', 'dynamic', 'static', 'none'), not 'always'
ValueError: dtype must be one of torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, not torch.int8
ValueError: activation_cap must be a positive, finite number or None, not -1
ValueError: quantize takes a weight [N, K] or stacked experts [E, N, K], not [8]
TypeError: expected bfloat16, float16, float32 or float64, not torch.int32
TypeError: recipe must be a float8.Recipe, not 'row'
ValueError: bounds need 0 <= amax_min <= amax_max and 0 < amax_max, not 2 and 1
ValueError: a seed has no effect without rounding='stochastic'
ValueError: activations='static' needs an input_scale, and no other mode takes one
ValueError: the input scale of the weight must be positive and finite, not 0.0
RuntimeError: scale must be [4, 1] of torch.float32 on cpu, but is [4] of torch.float32 on cpu
ValueError: qdata must be [..., N, K] of torch.float8_e4m3fn, but is [4, 8] of torch.float32""",
    )
