"""The CUDA products and their runtime, on a GPU."""

import concurrent.futures
import math

import pytest
import torch
import torch.nn.functional as F
from planning import matmul_of, operands_of
from products import assert_is_product
from support import DENSE_DTYPES, E4M3, E5M2, FP8_DTYPES, assert_equal, relative_error, run_python, weight

import float8
from float8 import Float8Tensor, Recipe, ops
from float8.kernels import casts
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.cuda import decode, mma_gemm, sm90_dequant_gemm, sm90_gemm, sm90_mixed_gemm
from float8.kernels.gemm.problem import Operands
from float8.recipe import Quantized, block_of
from float8.tensor.matmul import linear_operands

pytestmark = pytest.mark.gpu
HALVES = torch.bfloat16, torch.float16


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm90")


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("granularity", ["row", "tensor", "block", (5, 64)])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (13, 50), (257, 1031), (576, 1536), (4100, 2064), (9000, 272)])
def test_decode(dtype, granularity, n, k):
    w = weight(n, k, granularity=granularity, dtype=dtype, device="cuda")
    for m, bias in [(1, None), (8, random(n, dtype=dtype)), (9, None), (16, random(n, dtype=dtype)), (41, None)]:
        x = random(m, k, dtype=dtype)
        assert float8.explain(x, w).kernel.endswith(("decode", "mixed_gemm", "dequant_gemm") if m > 8 else "decode")
        assert_is_product(F.linear(x, w, bias), x, w, bias)
        operands = operands_of(x, w, bias)
        assert_is_product(*MATMUL.prepare(decode.KERNEL, matmul_of(operands))(operands), x, w, bias, "cuda_decode")


@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize("dtype", HALVES)
def test_decode_reads_every_code_in_every_position(fp8, dtype):
    every = torch.arange(256, dtype=torch.uint8, device="cuda")
    for column in (0, 1, 2, 3, 21, 63):
        qdata = torch.zeros(256, 64, dtype=torch.uint8, device="cuda")
        qdata[:, column] = every
        w = Float8Tensor(qdata.view(fp8), torch.ones(256, 1, device="cuda"), Recipe(dtype=fp8), dtype)
        expected = every.view(fp8).to(dtype).nan_to_num(math.nan, math.nan, math.nan)
        assert_equal(F.linear(torch.ones(64, dtype=dtype, device="cuda"), w), expected)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", HALVES)
def test_the_tensor_cores_widen_every_code_exactly_whatever_is_beside_it(fp8, dtype):
    every = torch.arange(256, dtype=torch.uint8, device="cuda")
    finite = every[every.view(fp8).float().isfinite()]
    qdata = finite[torch.randint(len(finite), (512, 128), device="cuda")]
    qdata[:256] = finite.max()
    qdata[every.long(), every.long() % 128] = every
    w = Float8Tensor(qdata.view(fp8), torch.ones(512, 1, device="cuda"), Recipe("row", "none", fp8), dtype)
    x, values = torch.eye(128, dtype=dtype, device="cuda"), qdata.view(fp8).to(dtype)
    assert float8.explain(x, w).kernel == "sm90_mixed_gemm"
    assert_equal(F.linear(x, w), values.where(values.isfinite().all(1, keepdim=True), math.nan).T)


@pytest.mark.parametrize("dtype", DENSE_DTYPES)
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
@pytest.mark.parametrize(
    ("granularity", "activations"),
    [
        ("row", "dynamic"),
        ("tensor", "dynamic"),
        ("tensor", "static"),
        ("row", "static"),
        ("block", "dynamic"),
        ("block", "static"),
        ((256, 384), "dynamic"),
        ((1, 32), "dynamic"),
        ("block", "none"),
    ],
)
def test_many_rows(dtype, fp8, granularity, activations):
    for m, n, k in [(17, 48, 128), (131, 400, 640), (256, 512, 1024)]:
        w = weight(n, k, granularity=granularity, activations=activations, fp8=fp8, dtype=dtype, device="cuda")
        for bias in (None, random(n, dtype=dtype)):
            x = random(m, k, dtype=dtype)
            assert_is_product(F.linear(x, w, bias), x, w, bias)


@pytest.mark.parametrize("granularity", ["row", "tensor", "block"])
def test_the_fallback_has_bounded_scratch(granularity, monkeypatch):
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", "sm90_*,cuda_mma_*")
    w = weight(16400, 4096, granularity=granularity, activations="none", dtype=torch.bfloat16, device="cuda")
    x, bias = random(2049, 4096), random(16400)
    assert float8.explain(x, w).kernel == "dequantize_matmul"
    F.linear(x, w, bias)
    torch.cuda.reset_peak_memory_stats()
    result = F.linear(x, w, bias)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 48 * 2**20
    assert_is_product(result, x, w, bias)


def test_the_fallback_runs_with_sums_in_float16_allowed(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    w, x = (
        weight(257, 264, activations="none", dtype=torch.float16, device="cuda"),
        random(300, 264, dtype=torch.float16),
    )
    assert float8.explain(x, w).kernel == "dequantize_matmul"
    assert relative_error(F.linear(x, w), x.float() @ w.dequantize(torch.float32).T) < 0.01


def test_offsets_have_64_bits():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of free GPU memory")
    last = weight(64, 2**15, dtype=torch.bfloat16, device="cuda")
    qdata, scale = torch.zeros(2**16 + 64, 2**15, dtype=E4M3, device="cuda"), torch.ones(2**16 + 64, 1, device="cuda")
    qdata[-64:], scale[-64:] = last.qdata, last.scale
    w, x = Float8Tensor(qdata, scale), random(2, 2**15)
    assert_is_product(F.linear(x, w)[:, -64:], x, last)
    dense = w.dequantize()
    assert_equal(dense[-64:], last.dequantize())
    assert_equal(float8.quantize(dense)[-64:].dequantize(), float8.quantize(dense[-64:]).dequantize())


@pytest.mark.parametrize("rows", [4, 64, 600])
def test_a_chain_of_launches_on_a_side_stream_and_in_a_graph(rows):
    w, x = weight(1024, 1024, dtype=torch.bfloat16, device="cuda").mul_(0.03), random(rows, 1024)

    def chain(x, wait=lambda: None):
        for _ in range(20):
            x = F.linear(x, w)
            wait()
        return x

    expected = chain(x, torch.cuda.synchronize)
    assert expected.isfinite().all() and expected.any()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)  # a launch on any other stream would now read `late` too early
        late = x.clone()
        assert_equal(chain(late).cpu(), expected)
    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        result = chain(static)
    static.copy_(x)
    graph.replay()
    assert_equal(result, expected)


@pytest.mark.parametrize(("rows", "activations"), [(4, "none"), (64, "none"), (64, "dynamic")])
def test_a_product_that_starts_early_waits_for_the_kernel_that_writes_its_weight(rows, activations):
    recipe, x = Recipe(activations=activations), random(rows, 2048)
    sources = random(8, 2048, 2048).unbind()

    def product(dense, wait=lambda: None):
        qdata, scale = casts.quantize(dense, (1, 0), E4M3)  # the allocator hands out the same memory each time
        wait()
        return torch.ops.float8.linear(x, qdata, scale, None, None, *block_of(recipe), activations, False, None)

    expected, graph = [product(dense, torch.cuda.synchronize) for dense in sources], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [product(dense) for dense in sources]
    graph.replay()
    assert_equal(results, expected)


def test_threads_that_have_not_used_cuda():
    w, inputs = weight(256, 256, dtype=torch.bfloat16, device="cuda"), random(64, 2, 256).unbind()
    expected = [F.linear(x, w) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_equal(list(pool.map(lambda x: F.linear(x, w), inputs)), expected)


def test_first_use_inside_a_graph_capture(tmp_path):
    program = """
        import torch, float8
        w = float8.quantize(torch.eye(128).bfloat16()).cuda()
        graph, x = torch.cuda.CUDAGraph(), torch.ones(3, 128, dtype=torch.bfloat16, device="cuda")
        with torch.cuda.graph(graph):
            y = torch.nn.functional.linear(x, w)
        graph.replay()
        print(y.sum().item())
    """
    assert run_python(program, FLOAT8_CACHE_DIR=str(tmp_path)) == "384.0"
    assert list(tmp_path.glob("decode-*"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_a_device_that_is_not_current():
    w, x = weight(64, 64, dtype=torch.bfloat16, device="cuda:1"), random(2, 64).to("cuda:1")
    assert_is_product(F.linear(x, w), x, w)
    assert torch.cuda.current_device() == 0


def forced(kernel, tiling, x, *layers):
    """The products of x with each (weight, bias), from one launch of this kernel with this tiling."""
    weights, _, options = zip(*(linear_operands(w) for w, _ in layers), strict=True)
    operands = Operands(x, weights, tuple(bias for _, bias in layers), options=options[0])
    p = matmul_of(operands)
    if not tiling.fits(p):
        pytest.skip("this tiling does not fit")
    return MATMUL.prepare(kernel, p, tiling)(operands)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("granularity", ["row", "block", (1, 128)], ids=str)
@pytest.mark.parametrize("tiling", sm90_gemm.TILINGS, ids=str)
def test_every_gemm_tiling(granularity, tiling):
    # Few steps for the splits, several rounds of scales, and more tiles than multiprocessors.
    for m, n, k in [(17, 40, 144), (301, 1000, 4368), (2100, 4104, 272)]:
        w = weight(n, k, granularity=granularity, activations="dynamic", dtype=torch.bfloat16, device="cuda")
        x, bias = random(m, k), random(n)
        assert_is_product(*forced(sm90_gemm.KERNEL, tiling, x, (w, bias)), x, w, bias)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("granularity", ["row", "block", (1, 32)], ids=str)
@pytest.mark.parametrize("tiling", sm90_mixed_gemm.TILINGS, ids=str)
def test_every_mixed_gemm_tiling(granularity, tiling):
    for m, n, k in [(9, 40, 144), (131, 200, 17040), (700, 4104, 272)]:  # as above
        w = weight(n, k, granularity=granularity, activations="none", dtype=torch.bfloat16, device="cuda")
        x, bias = random(m, k), random(n)
        (result,) = forced(sm90_mixed_gemm.KERNEL, tiling, x, (w, bias))
        assert_is_product(result, x, w, bias, "sm90_mixed_gemm")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("granularity", ["row", "block", (1, 32)], ids=str)
@pytest.mark.parametrize("tiling", sm90_dequant_gemm.TILINGS, ids=str)
def test_every_dequantizing_tiling_forward_and_for_a_gradient(granularity, tiling):
    for m, n, k in [(9, 48, 144), (131, 208, 4480), (700, 4112, 272)]:
        w = weight(n, k, granularity=granularity, activations="none", dtype=torch.bfloat16, device="cuda")
        x, bias, gradient = random(m, k), random(n), random(m, n)
        (result,) = forced(sm90_dequant_gemm.KERNEL, tiling, x, (w, bias))
        assert_is_product(result, x, w, bias, "sm90_dequant_gemm")
        (result,) = forced(sm90_dequant_gemm.KERNEL, tiling, gradient, (w.T, None))
        assert relative_error(result, gradient.float() @ w.dequantize(torch.float32)) < 2**-8


@pytest.mark.parametrize("granularity", ["row", "block", (1, 64)])
@pytest.mark.parametrize("tiling", [*mma_gemm.MIXED.tilings, *mma_gemm.FP8.tilings], ids=str)
def test_every_portable_tiling(granularity, tiling):
    kernel, activations = (mma_gemm.FP8, "dynamic") if tiling.x_is_fp8 else (mma_gemm.MIXED, "none")
    for m, n, k in [(17, 42, 144), (301, 1002, 4368), (2100, 4104, 272)]:
        w = weight(n, k, granularity=granularity, activations=activations, dtype=torch.bfloat16, device="cuda")
        x, bias = random(m, k), random(n)
        assert_is_product(*forced(kernel, tiling, x, (w, bias)), x, w, bias, kernel.name)


@pytest.mark.parametrize("granularity", ["row", "block"])
@pytest.mark.parametrize("tiling", decode.TILINGS, ids=str)
def test_every_decode_tiling(granularity, tiling):
    w = weight(301, 9040, granularity=granularity, activations="none", dtype=torch.bfloat16, device="cuda")
    for m in 8 * tiling.x_tiles + 3, 8 * tiling.x_tiles - 3:
        x, bias = random(m, 9040), random(301)
        assert_is_product(*forced(decode.KERNEL, tiling, x, (w, bias)), x, w, bias, "cuda_decode")


@pytest.mark.parametrize("granularity", ["row", "block"])
@pytest.mark.parametrize("tiling", decode.TILINGS, ids=str)
def test_products_that_share_a_launch_give_the_bytes_of_any_tiling_that_splits_k_alike(granularity, tiling):
    index = decode.TILINGS.index(tiling)
    heights, m = (301, 1, 2 * tiling.rows, 130)[: 2 + index % 3], 8 * tiling.x_tiles + (3, -3)[index % 2]
    x, options = random(m, 2064), {"granularity": granularity, "dtype": torch.bfloat16, "device": "cuda"}
    layers = [(weight(n, 2064, activations="none", **options), random(n) if n % 2 else None) for n in heights]
    other = next(t for t in decode.TILINGS if t.k_warps == tiling.k_warps)
    assert_equal(
        forced(decode.KERNEL, tiling, x, *layers), [forced(decode.KERNEL, other, x, layer)[0] for layer in layers]
    )


@pytest.mark.parametrize("m", [0, 1, 8, 9, 16, 17, 200])
@pytest.mark.parametrize("heights", [(4096, 1024, 1024), (8192, 1024, 1024), (14336, 14336), (0, 5, 4099, 16)])
def test_siblings_give_the_bytes_that_they_give_alone(m, heights):
    ws = [float8.quantize(random(n, 2048 + 16 * (i == 1))) for i, n in enumerate(heights)]
    x, qdatas, scales = random(m, 2048), [w.qdata[:, :2048] for w in ws], [w.scale for w in ws]
    qdatas[-1].view(torch.uint8)[3, 7] = 0x7F  # NaN, which must stay in its own product
    recipe = 1, 0, "auto", False, None
    alone = [ops.linear(x, *each, None, None, *recipe) for each in zip(qdatas, scales, strict=True)]
    assert_equal(ops.sibling_linears(x, qdatas, scales, [None] * len(ws), *recipe, ""), alone)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("granularity", "kernel"), [("row", "scaled_mm_row"), ("block", "scaled_mm_block")])
def test_on_hopper_float32_goes_to_scaled_mm(granularity, kernel):
    w, x = weight(400, 1536, granularity=granularity, device="cuda"), random(301, 1536, dtype=torch.float32)
    assert float8.explain(x, w, x[0, :400]).kernel == kernel
    assert_is_product(F.linear(x, w, x[0, :400]), x, w, x[0, :400])


@pytest.mark.parametrize("tiling", [sm90_gemm.TILINGS[0], sm90_gemm.TILINGS[-1]], ids=str)
def test_the_scales_of_x_count_the_same_in_any_layout(hopper, tiling):
    """TMA loads aligned columns of scales, and threads copy all others."""
    w, x = float8.quantize(random(400, 4352), Recipe("block", "dynamic")), random(301, 4352) ** 3
    call, (codes, scale) = operands_of(x, w), casts.quantize(x, (1, 128), E4M3)
    multiply = sm90_gemm.plan(matmul_of(call), tiling)
    layouts = scale, scale.contiguous(), scale.T.contiguous().T
    assert len({each.stride() for each in layouts}) == 3
    by_tma, *copied = (multiply(call._replace(x=Quantized(codes, each, (1, 128))))[0] for each in layouts)
    expected = casts.dequantize(codes, scale, (1, 128), torch.float32) @ w.dequantize(torch.float32).T
    assert relative_error(by_tma, expected) < 0.01
    for result in copied:
        assert_equal(result, by_tma)
