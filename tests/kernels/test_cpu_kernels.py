"""Each CPU entry that this machine has, against the reference's bytes and the float64 oracle."""

import math
import types
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from planning import CPU, matmul_of, operands_of, run_cast
from products import rounded_activations
from support import DENSE_DTYPES, FP8_DTYPES, assert_equal, codes, exact, quick, weight

from float8 import reference
from float8.kernels.casts import cpu as casts
from float8.kernels.casts.problems import Dequantize, Quantize, StochasticRound
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm import cpu as products
from float8.kernels.runtime.cpu import compiler, loading
from float8.recipe import FORMATS, grid_shape
from float8.reference import stochastic

# The portable loop at AVX-512's width runs all of that kernel but its few intrinsics, on any x86 processor.
WIDE = compiler.InstructionSet("wide", ("-DVECTOR_BYTES=64", "-mavx2"), ("AVX2",))
BLOCKS = [(1, 0), (0, 0), (0, 1), (128, 128), (3, 20), (1, 32), (2, 1), (1000, 1000)]

each_fp8 = pytest.mark.parametrize("fp8", FP8_DTYPES, ids=str)
each_dense = pytest.mark.parametrize("dense", DENSE_DTYPES, ids=str)
denses, fp8s, seeds = st.sampled_from(DENSE_DTYPES), st.sampled_from(FP8_DTYPES), st.integers(-(2**63), 2**63 - 1)


@pytest.fixture(scope="module", params=[*compiler.INSTRUCTION_SETS, WIDE], ids=lambda each: each.name)
def kernels(request):
    if reason := loading.processor_refusal(request.param):
        pytest.skip(reason)
    own = [kernel for kernel in MATMUL.kernels if kernel.name.startswith(f"cpu_{request.param.name}_")]
    matmuls = own or [products.decode_kernel(request.param), products.matmul_kernel(request.param)]

    def cast(name, call):
        kernel = casts._kernel(name, getattr(casts, f"_{name}"), request.param)
        return lambda *arguments: run_cast(kernel, call(*arguments))

    calls = {"quantize": Quantize, "dequantize": Dequantize, "stochastic_round": StochasticRound}
    by_name = {name: cast(name, call) for name, call in calls.items()}
    return types.SimpleNamespace(instructions=request.param, matmuls=matmuls, **by_name)


def hard_values(dense):
    """Every 16-bit value. For float32, every tie of the fp8 formats and the floats on either side of it."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).view(256, 256)
    if dense != torch.float32:
        return every.to(torch.int16).view(dense)
    return torch.cat([(every << 16) + offset for offset in (-1, 0, 1)]).view(torch.float32)


def spread(rows, columns, dtype):
    """A matrix of many magnitudes, with a gap after each row and an odd address."""
    values = torch.randn(rows, columns + 3) * torch.randn(rows, columns + 3).mul(2).exp()
    return values.to(dtype)[:, 1:-2]


def assert_quantizes_as_reference(kernels, *job):
    (qdata, scale), (expected_qdata, expected_scale) = kernels.quantize(*job), reference.quantize(*job)
    assert_equal(scale, expected_scale)
    # The sign of a NaN is the processor's choice.
    is_nan = expected_qdata.float().isnan()
    assert torch.equal(qdata.float().isnan(), is_nan)
    assert torch.equal(codes(qdata)[~is_nan], codes(expected_qdata)[~is_nan])


def assert_same_floats(actual, expected):
    assert_equal(actual, expected)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


@each_dense
@each_fp8
def test_quantize_rounds_every_value_as_the_reference(kernels, dense, fp8):
    for scale in (1.0, 0.0123, 2.0**-126, 3e30):
        assert_quantizes_as_reference(kernels, hard_values(dense), (0, 0), fp8, 0, math.inf, torch.full((1, 1), scale))
    for block in ((1, 0), (1, 32), (4, 128)):
        assert_quantizes_as_reference(kernels, hard_values(dense), block, fp8, 0.0, math.inf)
        assert_quantizes_as_reference(kernels, hard_values(dense), block, fp8, 0.1, 7.3)


@quick
@given(st.integers(1, 140), st.integers(1, 300), st.sampled_from(BLOCKS), denses, fp8s, st.booleans())
def test_casts_take_any_shape_and_block(kernels, rows, columns, block, dense, fp8, has_stored_scales):
    x = spread(rows, columns, dense)
    stored = torch.rand(grid_shape(x.shape, block)[::-1]).T
    assert_quantizes_as_reference(kernels, x, block, fp8, 0.0, math.inf, stored if has_stored_scales else None)
    job = torch.randint(256, (rows, columns + 3), dtype=torch.uint8).view(fp8)[:, 1:-2], stored, block, dense
    assert_same_floats(kernels.dequantize(*job), reference.dequantize(*job))


@each_dense
@each_fp8
def test_dequantize_rounds_every_code_as_the_reference(kernels, dense, fp8):
    special = torch.tensor([0.0, -0.0, math.inf, math.nan, 3e38, 1e-45, 1 + 2**-8, 1 + 2**-11, 65520 / 256])
    scale = torch.cat([special, 2.0 ** torch.arange(-149, 128), torch.randn(500) * torch.randn(500).mul(9).exp()])
    qdata = torch.arange(256, dtype=torch.uint8).view(fp8).expand(len(scale), 256)
    job = qdata, scale[:, None], (1, 0), dense
    assert_same_floats(kernels.dequantize(*job), reference.dequantize(*job))


@each_dense
@each_fp8
def test_stochastic_round_gives_the_reference_bytes_for_every_value(kernels, dense, fp8):
    job = hard_values(dense), fp8, torch.tensor(-(2**40) - 7), 2**35 - 1003
    assert torch.equal(codes(kernels.stochastic_round(*job)), codes(stochastic.stochastic_round(*job)))


@quick
@given(st.integers(1, 9), st.integers(1, 400), st.integers(0, 2**40), seeds, denses, fp8s)
def test_stochastic_round_takes_any_length_and_offset(kernels, rows, columns, first_index, seed, dense, fp8):
    job = spread(rows, columns, dense), fp8, torch.tensor(seed), first_index
    assert torch.equal(codes(kernels.stochastic_round(*job)), codes(stochastic.stochastic_round(*job)))


def results(matmuls, x, w, bias=None):
    """By entry, from each one that takes the product."""
    operands = operands_of(x, w, bias)
    product = matmul_of(operands)
    accepting = [entry for entry in matmuls if entry.refusal(product) is None]
    assert accepting
    return {entry.name: entry.plan(product)(operands)[0] for entry in accepting}


def assert_close_to_oracle(results, x, values, bias, dtype):
    """Nothing but the sums and the result is rounded, except by the entries that multiply in bfloat16."""
    expected = x @ values.T + (0 if bias is None else bias.double())
    unit = torch.finfo(dtype).eps / 2
    for name, actual in results.items():
        per_term = (x.shape[1] + 4) * 2.0**-24 + (2 * unit if "bf16" in name or "amx" in name else 0)
        bound = per_term * (x.abs() @ values.abs().T) + 1.01 * unit * expected.abs() + torch.finfo(dtype).tiny
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        assert ((actual.double() - expected).abs() <= bound).all(), name


@quick
@given(
    st.integers(1, 11),
    st.integers(1, 140),
    st.integers(1, 300),
    st.sampled_from(["row", "tensor", "block", (3, 20), (5, 32)]),
    st.sampled_from(["none", "dynamic", "static"]),
    denses,
    fp8s,
    st.booleans(),
)
def test_products_round_only_their_result(kernels, m, n, k, granularity, activations, dense, fp8, has_bias):
    w = weight(n, k, granularity=granularity, activations=activations, fp8=fp8, dtype=dense)
    x, bias = torch.randn(m, k).to(dense), torch.randn(n).to(dense) if has_bias else None
    wide = x.double() if activations == "none" else rounded_activations(x, w)
    assert_close_to_oracle(results(kernels.matmuls, x, w, bias), wide, exact(w), bias, dense)


@pytest.mark.parametrize("granularity", ["row", "tensor", "block", (3, 20)])
@pytest.mark.parametrize("transposed", [False, True])
def test_tiles_may_cut_through_blocks(kernels, monkeypatch, granularity, transposed):
    monkeypatch.setattr(products, "TILE_BYTES", 1)
    monkeypatch.setattr(products, "ACTIVATION_BYTES", 8000)
    w = weight(290, 290, granularity=granularity, dtype=torch.bfloat16)
    x, bias = torch.randn(23, 290).bfloat16(), torch.randn(290).bfloat16()
    w, values = (w.T, exact(w).T) if transposed else (w, exact(w))
    # Every processor can run the plan of the bfloat16 entry, if slowly.
    dequantize = loading.Library("dequantize", kernels.instructions).load(CPU)
    in_bf16 = replace(kernels.matmuls[-1], name="bf16", plan=lambda p: products.plan_matmul(p, dequantize, x.dtype))
    assert_close_to_oracle(results([*kernels.matmuls, in_bf16], x, w, bias), x.double(), values, bias, x.dtype)


def test_autocast_does_not_reach_the_tiles(kernels):
    w, x = weight(40, 50), torch.randn(3, 50)
    with torch.autocast("cpu"):
        actual = results(kernels.matmuls, x, w)
    assert_close_to_oracle(actual, x.double(), exact(w), None, x.dtype)


@each_fp8
def test_products_read_every_code(kernels, fp8):
    w = weight(256, 70, fp8=fp8)
    w.qdata.view(torch.uint8).zero_()[range(256), torch.arange(256) % 70] = torch.arange(256, dtype=torch.uint8)
    w.scale.fill_(0.5)
    for m in (1, 2, 3, 4):
        for actual in results(kernels.matmuls, torch.ones(m, 70), w).values():
            assert_equal(actual, exact(w).sum(1).float().expand(m, 256))


@each_fp8
def test_a_nan_spoils_only_its_own_row_or_column(kernels, fp8):
    w, x = weight(37, 75, granularity=(2, 32), fp8=fp8), torch.randn(6, 75)
    w.qdata.view(torch.uint8)[[0, 36], [74, 0]] = FORMATS[fp8].nan_code
    x[4, 0] = math.nan
    for actual in results(kernels.matmuls, x, w).values():
        assert torch.equal(actual.isnan(), (x.double() @ exact(w).T).isnan())


def test_decode_gives_a_row_the_same_bits_in_any_batch(kernels):
    w, x = weight(50, 700, granularity="block"), torch.randn(7, 700)
    (together,) = results(kernels.matmuls[:1], x, w).values()
    for m in range(1, 7):
        assert torch.equal(*results(kernels.matmuls[:1], x[-m:], w).values(), together[-m:])


def test_threads_change_no_bit(kernels):
    w, x = weight(1001, 1030, granularity="block"), torch.randn(5, 1030)
    dense, seed = w.dequantize(), torch.tensor(3)

    def everything(threads):
        torch.set_num_threads(threads)
        quantized = [part for block in BLOCKS[:5] for part in kernels.quantize(dense, block, w.recipe.dtype)]
        rounded = kernels.stochastic_round(dense, w.recipe.dtype, seed)
        dequantized = kernels.dequantize(w.qdata, w.scale, (128, 128), torch.bfloat16)
        parts = [*quantized, rounded, dequantized, *results(kernels.matmuls[:1], x, w).values()]
        return torch.cat([part.flatten().view(torch.uint8) for part in parts])

    before = torch.get_num_threads()
    try:
        assert torch.equal(everything(3), everything(1))
    finally:
        torch.set_num_threads(before)
