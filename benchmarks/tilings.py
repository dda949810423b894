"""How much slower the cost models' tilings are than the best ones, on shapes that they were not fitted to.

Run: python benchmarks/tilings.py
"""

import statistics

from linear import OTHER_MODELS, random, time_of, weights
from timing import print_header, print_machine, print_row

from float8 import Recipe
from float8.kernels import table
from float8.kernels.cuda import decode, decode_tiling, gemm, gemm_tiling


def chosen_over_best(m, n, k):
    operands, x = weights(n, k, Recipe()), random(m, k)
    signature = table.signature(x, operands[0].qdata, operands[0].scale, None, None)
    product = table.describe_product(signature, 1, 0, "auto", False, None)
    kernel, tilings = (decode, decode_tiling.candidates(product)) if m <= 16 else (gemm, gemm_tiling.TILINGS)

    def time_with(tiling):
        multiply = kernel.plan(product, tiling)
        return time_of(lambda w: multiply(x, w.qdata, w.scale, None, None), m, operands)

    times = {tiling: time_with(tiling) for tiling in tilings}
    return times[kernel.choose_tiling(product)] / min(times.values())


if __name__ == "__main__":
    print_machine()
    print_header("Time of the chosen tiling over the best one's", "M", "geometric mean", "worst")
    for m in (1, 16, 48, 100, 333):
        ratios = [chosen_over_best(m, *shape) for shape in OTHER_MODELS["Qwen2.5-7B"] + OTHER_MODELS["Flux"][:4]]
        print_row(m, statistics.geometric_mean(ratios), max(ratios))
