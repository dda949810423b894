import hashlib
import math

import pytest
import torch
from expecttest import assert_expected_inline
from support import DENSE_DTYPES, E4M3, FNUZ, FP8_DTYPES, assert_equal, assert_same_storage, codes, kept_share

import float8
from float8 import Recipe
from float8.kernels import casts
from float8.reference import stochastic


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def neighbours(values, fp8):
    """The nearest fp8 values below and above, in float64, by a search of the sorted format."""
    grid = torch.arange(256, dtype=torch.uint8).view(fp8).double()
    grid = grid[grid.isfinite()].unique().to(values.device)
    values = values.double().clamp(grid[0], grid[-1])
    return grid[torch.searchsorted(grid, values, right=True) - 1], grid[torch.searchsorted(grid, values)]


def test_philox_gives_the_published_first_answer():
    # Random123's known answer for Philox4x32-10 with a zero counter and key.
    words = stochastic.philox(torch.tensor(0), torch.tensor(0)).tolist()
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_goes_to_a_neighbour_without_bias(device, fp8, dtype):
    values = every_value(dtype).to(device)
    values, draws = values[~values.isnan()], 256
    below, above = neighbours(values, fp8)
    rounded = float8.stochastic_round(values.expand(draws, -1), fp8, seed=1).float()
    assert ((rounded == below) | (rounded == above)).all()

    between = below != above
    chance = ((values.double() - below) / (above - below))[between]
    surplus = (rounded == above).sum(0)[between] - draws * chance
    variance = draws * chance * (1 - chance)
    assert (surplus.abs() <= 5 * variance.sqrt() + 4).all()
    outward = (surplus * values[between].sign()).sum()
    assert outward.abs() <= 4 * variance.sum().sqrt()


@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize("dtype", DENSE_DTYPES)
def test_special_values(device, fp8, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(fp8)
    finite = every.view(torch.uint8)[every.float().isfinite()].repeat(500)
    assert torch.equal(codes(float8.stochastic_round(finite.view(fp8).to(device, dtype), fp8)), finite)

    largest = torch.finfo(fp8).max
    special = torch.tensor([math.inf, -math.inf, 60000, math.nan, -math.nan, -0.0, -1e-30], dtype=dtype, device=device)
    rounded = float8.stochastic_round(special, fp8).float()
    assert_equal(rounded, torch.tensor([largest, -largest, largest, math.nan, math.nan, 0, 0]))
    assert rounded[-2:].signbit().tolist() == [fp8 != FNUZ] * 2


@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize("subnormal", [False, True])
def test_a_thousandth_of_an_ulp_is_kept(device, fp8, subnormal):
    info = torch.finfo(fp8)
    ulp = 2.0**-3 if fp8 != torch.float8_e5m2 else 2.0**-2
    start, ulp = (info.tiny / 2, info.tiny * ulp) if subnormal else (1.0, ulp)
    rounded = float8.stochastic_round(torch.tensor(start + ulp / 1000, device=device).expand(2**24), fp8, seed=2)
    steps = (codes(rounded) - codes(torch.tensor([start]).to(fp8))).sum().item()
    assert steps / 2**24 == pytest.approx(1e-3, rel=0.03)


def test_the_bytes_are_pinned(device):
    ramp = torch.arange(1, 13, device=device) * 0.1
    assert_expected_inline(
        str(float8.stochastic_round(ramp, seed=0).float().tolist()),
        """[0.1015625, 0.203125, 0.3125, 0.40625, 0.5, 0.625, 0.75, 0.8125, 0.9375, 1.0, 1.0, 1.125]""",
    )
    digest = hashlib.sha256()
    for fp8, seed in zip(FP8_DTYPES, (1, 2**40 + 5, 2**64 - 1), strict=True):
        for dtype in (torch.bfloat16, torch.float16):
            digest.update(codes(float8.stochastic_round(every_value(dtype).to(device), fp8, seed=seed)).numpy())
    assert_expected_inline(digest.hexdigest(), """aa195d6a9520eb1e5f5f6be32cbac22ae0a801c94d0d89a677301185ac132770""")


@pytest.mark.parametrize("dtype", DENSE_DTYPES)
@pytest.mark.parametrize("fp8", FP8_DTYPES)
def test_the_bytes_depend_only_on_seed_index_and_value(device, dtype, fp8):
    x = (torch.randn(601, 499) * torch.randn(601, 499).mul(4).exp()).to(dtype)
    expected = codes(stochastic.stochastic_round(x, fp8, torch.tensor(7)))
    x = x.to(device)
    for layout in (x, x.T.contiguous().T, torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape)):
        assert torch.equal(codes(float8.stochastic_round(layout, fp8, seed=7)), expected)
    for start in (*range(9), 4096):
        piece = casts.stochastic_round(x.flatten()[start : start + 1000], fp8, torch.tensor(7, device=device), start)
        assert torch.equal(codes(piece), expected.flatten()[start : start + 1000])
    far = [torch.tensor(7, device=device), 2**40 + 3]
    expected = stochastic.stochastic_round(x[0], fp8, *far)
    assert torch.equal(codes(casts.stochastic_round(x[0], fp8, *far)), codes(expected))
    assert not torch.equal(codes(float8.stochastic_round(x[0], fp8, seed=8)), codes(expected))


def test_empty_and_scalar_tensors(device):
    assert float8.stochastic_round(torch.empty(0, 3, device=device)).shape == (0, 3)
    assert float8.stochastic_round(torch.tensor(1.5, device=device)).item() == 1.5


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"seed must be None or an integer that fits 64 bits, not 1\.5"):
        float8.stochastic_round(torch.ones(1), seed=1.5)
    with pytest.raises(ValueError, match="dtype must be one of"):
        float8.stochastic_round(torch.ones(1), torch.bfloat16)
    with pytest.raises(TypeError, match=r"not torch\.int64"):
        float8.stochastic_round(torch.arange(3))


@pytest.mark.parametrize("compiled", [False, True])
def test_seeds(device, compiled, fresh_compiler):
    def draw(x):
        return [float8.stochastic_round(x, seed=seed) for seed in (None, None, 3)]

    function, x = torch.compile(draw, fullgraph=True) if compiled else draw, torch.randn(1000, device=device)
    function(x)
    torch.manual_seed(1)
    first, second = ([codes(each) for each in function(x)] for _ in range(2))
    torch.manual_seed(1)
    assert_equal([codes(each) for each in function(x)], first)
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[0], second[0])
    assert_equal(second[2], codes(float8.stochastic_round(x, seed=3)))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew():
    x, graph = torch.randn(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = float8.stochastic_round(x)
    graph.replay()
    first = codes(result)
    graph.replay()
    assert not torch.equal(codes(result), first)


@pytest.mark.parametrize("granularity", ["row", "block"])
def test_quantize_rounds_the_scaled_values(device, granularity):
    values = torch.randn(2, 601, 501)
    w = float8.quantize(values.to(device), Recipe(granularity), rounding="stochastic", seed=4)
    nearest = float8.quantize(values, Recipe(granularity))
    ones = float8.Float8Tensor(torch.ones(values.shape).to(E4M3), nearest.scale, nearest.recipe, torch.float32)
    qdata = float8.stochastic_round(values / ones.dequantize(), seed=4)
    assert_same_storage(w, float8.Float8Tensor(qdata, nearest.scale, nearest.recipe))
    assert kept_share(w.dequantize().cpu() - nearest, values - nearest) == pytest.approx(1, abs=0.02)
