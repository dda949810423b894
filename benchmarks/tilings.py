"""How much slower the cost models' tilings are than the best ones, on shapes that they were not fitted to.

Run: python benchmarks/tilings.py
"""

import statistics

from linear import OTHER_MODELS, random, time_of, weights
from timing import print_header, print_machine, print_row

from float8 import Recipe
from float8.kernels import table
from float8.kernels.cuda import decode, decode_tiling, gemm, gemm_tiling, mixed_gemm, mixed_gemm_tiling


def chosen_over_best(kernel, m, n, k):
    operands, x = weights(n, k, Recipe()), random(m, k)
    signature = table.signature(x, operands[0].qdata, operands[0].scale, None, None)
    product = table.describe_product(signature, 1, 0, "auto", False, None)
    tilings = {mixed_gemm: mixed_gemm_tiling.TILINGS, gemm: gemm_tiling.TILINGS}.get(kernel)

    def time_with(tiling):
        multiply = kernel.plan(product, tiling)
        return time_of(lambda w: multiply(x, w.qdata, w.scale, None, None), m, operands)

    times = {tiling: time_with(tiling) for tiling in tilings or decode_tiling.candidates(product)}
    return times[kernel.choose_tiling(product)] / min(times.values())


if __name__ == "__main__":
    print_machine()
    print_header("Time of the chosen tiling over the best one's", "Kernel", "M", "geometric mean", "worst")
    shapes = OTHER_MODELS["Qwen2.5-7B"] + OTHER_MODELS["Flux"][:4]
    for kernel, row_counts in (decode, (1, 16)), (mixed_gemm, (48, 100)), (gemm, (48, 100, 333)):
        for m in row_counts:
            ratios = [chosen_over_best(kernel, m, *shape) for shape in shapes]
            print_row(kernel.ENTRY.name, m, statistics.geometric_mean(ratios), max(ratios))
