"""F.linear on a GPU, beside bf16, torch's scaled_mm, DeepGEMM and torchao.

Run: python benchmarks/linear.py [whole] [block] [deepgemm] [shapes] [eager] [torchao]

"deepgemm" needs DeepGEMM, which is built from its repository or comes with vLLM, and nvcc.
"""

import functools
import statistics
import sys

import torch
import torch.nn.functional as F
from timing import copies_for, graph_time, print_header, print_machine, print_row, wall_time

import float8
from float8 import Recipe
from float8.kernels import casts
from float8.kernels.gemm import MATMUL, activations, scaled_mm
from float8.kernels.gemm.cuda import sm90_gemm
from float8.kernels.gemm.problem import MatmulOptions, Operands
from float8.kernels.specs import specs_of
from float8.recipe import Quantized

# N x K, with q, k and v as one weight, and gate and up as another.
LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
OTHER_MODELS = {
    "Qwen2.5-7B": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
    "Llama-70B": [(10240, 8192), (8192, 28672)],
    "Flux": [(9216, 3072), (3072, 3072), (12288, 3072)],
    "Small": [(2048, 2048), (2560, 2560)],
}
SHAPE_NAMES = [f"{n} x {k}" for n, k in LLAMA_8B]


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@functools.cache
def weights(n, k, recipe=None):
    """Copies of one weight: in bf16, or quantized by a recipe."""
    if recipe is None:
        dense = random(n, k)
        return [dense.clone() for _ in range(copies_for(dense.nbytes))]
    w = float8.quantize(weights(n, k)[0], recipe)
    return [w.clone() for _ in range(copies_for(n * k))]


def time_of(function, m, operands):
    """Short calls repeat within the graph, so that the cost of starting it does not count."""
    return graph_time(function, operands, least_calls=min(40, 2**38 // (max(m, 256) * operands[0].numel()) + 1))


def linear_time(m, operands, linear=F.linear):
    x = random(m, operands[0].shape[1])
    return time_of(lambda w: linear(x, w), m, operands)


@functools.cache
def bf16_time(m, n, k):
    return linear_time(m, weights(n, k))


def error_of(result, x, dense):
    """Relative to float64, over the first rows and columns."""
    expected = x[:64].double() @ dense[:512].double().T
    return f"{(result[:64, :512] - expected).norm() / expected.norm():.1e}"


def linear_error(m, w, linear=F.linear):
    x = random(m, w.shape[1])
    return error_of(linear(x, w), x, weights(*w.shape)[0])


@functools.cache
def ceilings():
    """Bytes and fp8 FLOP per microsecond: a sum over 4 GB, and cuBLAS with one scale and fast accumulation."""
    data, a = torch.ones(2**30, device="cuda"), random(8192, 8192).to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    product = functools.partial(torch._scaled_mm, a, a.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    return data.nbytes / graph_time(lambda _: data.sum()), 2 * 8192**3 / graph_time(lambda _: product())


def rate(m, times):
    """The mean over the shapes of whichever rate is closer to its ceiling."""
    pairs = list(zip(LLAMA_8B, times, strict=True))
    bandwidth = statistics.geometric_mean((n * k + 2 * m * (n + k)) / time for (n, k), time in pairs)
    flops = statistics.geometric_mean(2 * m * n * k / time for (n, k), time in pairs)
    shares = bandwidth / ceilings()[0], flops / ceilings()[1]
    return (
        f"{bandwidth / 1e6:.2f} TB/s, {shares[0]:.0%}"
        if shares[0] > shares[1]
        else f"{flops / 1e6:.0f} TFLOP/s, {shares[1]:.0%}"
    )


def print_comparison(m, ours, theirs, *notes):
    cells = [f"{a:.1f} / {b:.1f}" for a, b in zip(ours, theirs, strict=True)]
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    print_row(m, *cells, statistics.geometric_mean(ratios), min(ratios), rate(m, ours), *notes)


def print_comparison_header(title):
    print_header(title, "M", *SHAPE_NAMES, "speed-up", "lowest", "rate", "errors")


def whole():
    for recipe, row_counts in [
        (Recipe(), (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)),
        (Recipe("block"), (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)),
        (Recipe(activations="none"), (32, 64, 128, 256, 512, 1024, 2048, 8192)),
    ]:
        print_comparison_header(f"{recipe.granularity} scales, activations {recipe.activations!r}: µs of float8 / bf16")
        for m in row_counts:
            ours, theirs = zip(
                *((linear_time(m, weights(*s, recipe)), bf16_time(m, *s)) for s in LLAMA_8B), strict=True
            )
            errors = (linear_error(m, copies[0]) for copies in (weights(4096, 4096, recipe), weights(4096, 4096)))
            print_comparison(m, ours, theirs, " / ".join(errors))


def cublas_block_mode(x, product):
    return lambda weight: scaled_mm.block_wise(x, weight, None, product)


def deep_gemm_product(x, product):
    import deep_gemm

    left = x.qdata, deep_gemm.get_mn_major_tma_aligned_tensor(x.scale)
    out = x.qdata.new_empty(product.out_shape, dtype=product.dtype)

    def multiply(weight):
        deep_gemm.fp8_gemm_nt(left, weight[:2], out)
        return out

    return multiply


def block_products(m, n, k, peer):
    """Both get the same fp8 activations and scales. Errors are against float64 from those operands."""
    operands, x = weights(n, k, Recipe("block", "dynamic")), random(m, k)
    w = operands[0]

    def operand(w):
        return Quantized(w.qdata, w.scale, (128, 128))

    product = MATMUL.describe(specs_of(Operands(x, (operand(w),), options=MatmulOptions("dynamic"))))
    codes, scale, block = fp8_x = activations.quantized(product, x, None)
    ours, theirs = sm90_gemm.plan(product, sm90_gemm.KERNEL.best_tiling(product)), peer(fp8_x, product)
    contenders = lambda w: ours(Operands(fp8_x, (operand(w),)))[0], lambda w: theirs(operand(w))
    exact = casts.dequantize(codes[:64], scale[:64], block, torch.float64), w[:512].dequantize(torch.float64)
    return *(time_of(each, m, operands) for each in contenders), " / ".join(
        error_of(each(w), *exact) for each in contenders
    )


def block(peer=cublas_block_mode):
    print_comparison_header(f"block scales, the product alone: µs of float8 / {peer.__name__}")
    for m in (128, 1024, 8192):
        ours, theirs, errors = zip(*(block_products(m, n, k, peer) for n, k in LLAMA_8B), strict=True)
        print_comparison(m, ours, theirs, errors[1])


def deepgemm():
    block(deep_gemm_product)


def shapes():
    shown = (1, 16, 17, 40, 100, 129, 200, 333, 700, 1500, 4096, 8192)
    # cuBLAS is at its best on round numbers of rows, and float8 at its worst just past a tile.
    scanned = {*shown, *range(8, 257, 8), *range(288, 1025, 32), *range(65, 1026, 64), *range(1153, 3074, 384)}
    print_header("Default recipe: speed-up over bf16 at M rows", "N x K", *shown, f"lowest of {len(scanned)} M")
    for name, model_shapes in {"Llama-3-8B": LLAMA_8B, **OTHER_MODELS}.items():
        for n, k in model_shapes:
            ratios = {m: bf16_time(m, n, k) / linear_time(m, weights(n, k, Recipe())) for m in sorted(scanned)}
            worst = min(ratios, key=ratios.get)
            print_row(f"{name} {n} x {k}", *(ratios[m] for m in shown), f"{ratios[worst]:.2f} at {worst}")
            if (n, k) not in LLAMA_8B:
                weights.cache_clear()


def print_wall_times(contenders):
    print_header("Eager, no graph, M = 1, 4096 x 4096", "", "µs", "over bf16")
    x, contenders = random(1, 4096), {"bf16": weights(4096, 4096)[0], **contenders}
    rounds = [[wall_time(functools.partial(F.linear, x, w), 200, 1) for w in contenders.values()] for _ in range(9)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, time in zip(contenders, times, strict=True):
        print_row(name, time, time / times[0])


def eager():
    print_wall_times({"float8": weights(4096, 4096, Recipe())[0]})


def torchao(row_counts=(1, 128, 1024, 8192)):
    from torchao import quantization as ao

    def quantized(dense, config):
        layer = torch.nn.Linear(*dense.shape[::-1], bias=False, device="meta")
        layer.weight = torch.nn.Parameter(dense, requires_grad=False)
        ao.quantize_(layer, config)
        return layer.weight

    row = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
    theirs = {shape: [quantized(weights(*shape)[0], row) for _ in weights(*shape, Recipe())] for shape in LLAMA_8B}
    torch._dynamo.config.recompile_limit = 64
    compiled = torch.compile(lambda x, w: F.linear(x, w), dynamic=False, fullgraph=True)
    print_comparison_header("row scales: µs of float8 / compiled torchao. At 1024 and up both accumulate fast")
    for m in row_counts:
        recipe = Recipe(fast_accumulation=m >= 1024)
        times = [(linear_time(m, weights(*s, recipe)), linear_time(m, theirs[s], compiled)) for s in LLAMA_8B]
        errors = linear_error(m, weights(4096, 4096, recipe)[0]), linear_error(m, theirs[4096, 4096][0], compiled)
        print_comparison(m, *zip(*times, strict=True), " / ".join(errors))
    weight_only = quantized(weights(4096, 4096)[0], ao.Float8WeightOnlyConfig())
    print_wall_times({"torchao, weight only": weight_only, "torchao, row": theirs[4096, 4096][0]})


if __name__ == "__main__":
    print_machine()
    print(f"Ceilings: {ceilings()[0] / 1e6:.2f} TB/s, {ceilings()[1] / 1e6:.0f} fp8 TFLOP/s")
    parts = {part.__name__: part for part in (whole, block, deepgemm, shapes, eager, torchao)}
    with torch.no_grad():
        for name in sys.argv[1:] or parts:
            parts[name]()
