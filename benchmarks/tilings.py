"""How much slower the cost models' tilings are than the best ones, on shapes that they were not fitted to.

Run: python benchmarks/tilings.py
"""

import statistics

from linear import OTHER_MODELS, random, time_of, weights
from timing import print_header, print_machine, print_row

from float8 import Recipe
from float8.kernels import dispatch
from float8.kernels.cuda import decode, sm90_gemm, sm90_mixed_gemm
from float8.kernels.problem import Operands, Options, matmul_of
from float8.quantized import Quantized


def chosen_over_best(module, m, n, k):
    copies, x = weights(n, k, Recipe()), random(m, k)

    def operands(w):
        return Operands(x, (Quantized(w.qdata, w.scale, (1, 0)),))

    def time_with(tiling):
        multiply = dispatch.prepare(module.KERNEL, product, tiling)
        return time_of(lambda w: multiply(operands(w)), m, copies)

    product = matmul_of(operands(copies[0]), Options("auto"))
    tilings = decode.candidates(product) if module is decode else module.TILINGS
    times = {tiling: time_with(tiling) for tiling in tilings}
    return times[module.choose_tiling(product)] / min(times.values())


if __name__ == "__main__":
    print_machine()
    print_header("Time of the chosen tiling over the best one's", "Kernel", "M", "geometric mean", "worst")
    shapes = OTHER_MODELS["Qwen2.5-7B"] + OTHER_MODELS["Flux"][:4]
    for kernel, row_counts in (decode, (1, 16)), (sm90_mixed_gemm, (48, 100)), (sm90_gemm, (48, 100, 333)):
        for m in row_counts:
            ratios = [chosen_over_best(kernel, m, *shape) for shape in shapes]
            print_row(kernel.KERNEL.name, m, statistics.geometric_mean(ratios), max(ratios))
