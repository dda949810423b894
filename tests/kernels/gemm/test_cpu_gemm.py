"""The two kernels of gemm.h, on the processor's own instructions and on emulated ones."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from planning import CPU, matmul_of, named
from support import FP8_DTYPES, assert_equal, quick

from float8.contract import gates, runner
from float8.contract.case import Subject
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.contract.products import COMMON, ProductCase
from float8.kernels.gemm.problem import Operands
from float8.kernels.runtime.cpu import compiler, loading
from float8.recipe import Quantized, grid_shape

BF16 = torch.bfloat16
EMULATION = {"bf16_instructions.h": Path(__file__).with_name("emulated_bf16_instructions.h").read_text("utf-8")}
STORED_BLOCKS = [(1, 0), (0, 0), (0, 1), (128, 128), (1, 32), (1, 128), (5, 96)]
LAYOUTS = [
    *((block, layout) for block in STORED_BLOCKS if block != (0, 1) for layout in ("plain", "odd")),
    *((block[::-1], "transposed") for block in STORED_BLOCKS),
]
each_orientation = pytest.mark.parametrize("transposed", [False, True], ids=["stored", "transposed"])


@pytest.fixture(scope="module", params=["bf16_gemm", "amx_gemm", "emulated bf16_gemm", "emulated amx_gemm"])
def gemm(request):
    *is_emulated, name = request.param.split()
    with pytest.MonkeyPatch.context() as patch:
        if is_emulated:
            patch.setattr(loading, "extension_refusal", lambda name: None)
        if reason := loading.Library(name, compiler.AVX512).refusal(CPU, BF16):
            pytest.skip(reason)
        device = CPU._replace(edited_files=tuple(EMULATION.items())) if is_emulated else CPU
        yield Subject(MATMUL, named(f"cpu_avx512_{name}"), COMMON), device


def operands_of(x, qdata, scale, block, transposed=False):
    return Operands(x, (Quantized(qdata.T.contiguous().T if transposed else qdata, scale, block),))


def multiply(gemm, *job):
    operands = operands_of(*job)
    subject, device = gemm
    p = matmul_of(operands, device)
    assert subject.kernel.refusal(p) is None
    return subject.kernel.plan(p)(operands)[0]


def random_weight(n, k, block):
    return torch.randn(n, k).to(torch.float8_e4m3fn), torch.rand(grid_shape((n, k), block)), block


def test_the_contract(gemm):
    verdict, text = runner.check_kernel(*gemm)
    assert verdict == "pass", text


@quick
@given(st.integers(1, 70), st.integers(2, 300), st.integers(2, 1100), st.sampled_from(LAYOUTS), st.data())
def test_any_shape_and_layout(gemm, m, n, k, block_and_layout, data):
    block, layout = block_and_layout
    fp8, has_bias = data.draw(st.sampled_from(FP8_DTYPES)), data.draw(st.booleans())
    activations = data.draw(st.sampled_from(["none", "none", "dynamic", "static"]))
    case = ProductCase(m, n, k, block, activations, has_bias=has_bias, fp8=fp8, layout=layout)
    assert gates.judge(gemm[0], case, gemm[1]) <= 1


@pytest.mark.parametrize(
    "case",
    [
        ProductCase(1030, 70, 100, activations="dynamic"),
        ProductCase(500, 600, 1100, (128, 128)),
        ProductCase(530, 600, 520, (32, 1), layout="transposed"),
    ],
    ids=str,
)
def test_several_bands_panels_and_chunks(gemm, case):
    assert gates.judge(gemm[0], case, gemm[1]) <= 1


@each_orientation
@pytest.mark.parametrize("block", [(0, 0), (256, 32)], ids=str)
@pytest.mark.parametrize("fp8", FP8_DTYPES, ids=str)
def test_every_code_is_exact(gemm, fp8, block, transposed):
    codes = torch.zeros(256, 70, dtype=torch.uint8)
    codes[range(256), torch.arange(256) % 70] = torch.arange(256, dtype=torch.uint8)
    qdata, scale = codes.view(fp8), torch.full(grid_shape(codes.shape, block), 0.5)
    actual = multiply(gemm, torch.ones(3, 70, dtype=BF16), qdata, scale, block, transposed)
    assert_equal(actual, (qdata.float().sum(1) / 2).to(BF16).expand(3, 256))


@each_orientation
def test_a_nan_reaches_neither_its_neighbours_nor_a_later_call(gemm, transposed):
    x, (qdata, scale, block) = torch.randn(19, 75, dtype=BF16), random_weight(37, 75, (32, 32))
    nans = torch.full((64, 128), math.nan)
    multiply(gemm, nans.to(BF16), nans.to(qdata.dtype), scale[:1, :1], (0, 0), transposed)
    qdata.view(torch.uint8)[[0, 36], [74, 0]], x[17, 0] = 0x7F, math.nan
    expected = x.float() @ qdata.float().T
    assert torch.equal(multiply(gemm, x, qdata, scale, block, transposed).isnan(), expected.isnan())


@pytest.mark.parametrize("block", [(1, 0), (128, 128)], ids=str)
def test_a_row_has_the_same_bits_in_any_batch_layout_and_number_of_threads(gemm, block):
    x, weight = torch.randn(520, 1100, dtype=BF16), random_weight(130, 1100, block)
    together, before = multiply(gemm, x, *weight), torch.get_num_threads()
    try:
        for m, threads, transposed in (1, 1, False), (17, 3, True), (43, 2, False), (500, 3, False), (500, 1, True):
            torch.set_num_threads(threads)
            assert torch.equal(multiply(gemm, x[-m:], *weight, transposed), together[-m:])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("dtype", "block", "transposed", "reason"),
    [
        (torch.float16, (1, 0), False, "takes bfloat16, not torch.float16"),
        (BF16, (32, 20), False, "needs blocks to be a multiple of 32 wide, not 20"),
        (BF16, (20, 32), True, "needs blocks to be a multiple of 32 high, not 20"),
    ],
)
def test_refusals(gemm, dtype, block, transposed, reason):
    operands = operands_of(torch.ones(16, 64, dtype=dtype), *random_weight(64, 64, block), transposed)
    assert gemm[0].kernel.refusal(matmul_of(operands)) == reason
