"""Times the tilings of the products that Hopper takes, and shows how far the cost models' choices are from the best.

Run: python benchmarks/tilings.py measure TIMES.json [KERNEL ...]   on a GPU
     python benchmarks/tilings.py judge TIMES.json                  anywhere, after changing a cost model
     python benchmarks/tilings.py fit TIMES.json                    prints new COSTS. It needs scipy
"""

import collections
import functools
import json
import statistics
import sys
from pathlib import Path

import torch
from cost_fitting import fitted
from linear import LLAMA_8B, random
from timing import copies_for, graph_time, print_header, print_row

from float8.contract.building import compiler_pool
from float8.kernels import dispatch
from float8.kernels.gemm.cuda import decode, sm90_dequant_gemm, sm90_gemm, sm90_mixed_gemm
from float8.kernels.gemm.problem import Matmul, Operands, WeightLayout
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.device import Device
from float8.quantized import Quantized
from float8.recipe import grid_shape

FP8, HOPPER = torch.float8_e4m3fn, Device(torch.device("cuda", 0), 90, 132)
FITTED, HELD_OUT = [*LLAMA_8B, (1024, 4096), (5120, 14336)], [(3072, 3072), (18944, 3584)]
ROW_COUNTS = {
    decode: (1, 16, 32, 64),
    sm90_mixed_gemm: (16, 48, 100, 256),
    sm90_gemm: (48, 100, 333, 1024, 4096),
    sm90_dequant_gemm: (16, 32, 64, 128, 333, 1024, 4096),
}
MOST_LAYOUTS = 3


def products(module, shapes):
    for n, k in shapes:
        for block, is_transposed in module.KERNEL.layouts[:MOST_LAYOUTS]:
            grid = grid_shape((n, k), block)
            strides, scale_strides = ((1, n), (1, grid[0])) if is_transposed else ((k, 1), (grid[1], 1))
            layout = WeightLayout(n, FP8, strides, True, scale_strides, False)
            mode = "dynamic" if module.KERNEL.multiplies_fp8 else "none"
            yield from (Matmul(HOPPER, (m,), k, torch.bfloat16, (layout,), block, mode) for m in ROW_COUNTS[module])


def label(p):
    return f"{p.m} x {p.n} x {p.k} {p.block}"


def plausible(module, p):
    estimates = {t: t.microseconds(p) for t in (decode.candidates(p) if module is decode else module.TILINGS)}
    return [tiling for tiling, time in estimates.items() if time < 1.6 * min(estimates.values())]


@functools.lru_cache(maxsize=1)
def codes(size):
    return [random(size).mul_(128).clamp_(-448, 448).to(FP8) for _ in range(copies_for(size))]


def operands(p):
    x, grid = random(p.m, p.k), grid_shape((p.n, p.k), p.block)
    for copy in codes(p.n * p.k)[: 2 if p.m > 512 else None]:
        scale = torch.rand(grid[0] * grid[1], device="cuda").as_strided(grid, p.weight.scale_strides)
        yield Operands(x, (Quantized(copy.as_strided((p.n, p.k), p.weight.strides), scale, p.block),))


def jobs_of(modules):
    return [(module, p, plausible(module, p)) for module in modules for p in products(module, FITTED + HELD_OUT)]


def compile_all(jobs):
    with compiler_pool() as pool:
        variants = {module.variant(p, tiling) for module, p, tilings in jobs for tiling in tilings}
        list(pool.map(lambda variant: compiler.compiled(variant, HOPPER.capability), variants))


def measure(jobs):
    """With quantizing x, where the kernel needs that."""
    times = collections.defaultdict(dict)
    for module, p, tilings in jobs:
        calls = list(operands(p))
        times[module.KERNEL.name][label(p)] = {
            str(t): graph_time(dispatch.prepare(module.KERNEL, p, t), calls, 8 if p.m <= 512 else 2, replays=3)
            for t in tilings
        }
    return times


def timed(times, module, shapes):
    """Each product, and the times of its tilings."""
    for p in products(module, shapes):
        own = times[module.KERNEL.name][label(p)]
        yield p, {tiling: own[str(tiling)] for tiling in module.TILINGS if str(tiling) in own}


def judge(times, modules):
    print_header("Time of the chosen tiling over the best one's", "Kernel", "Shapes", "geometric mean", "worst")
    for module in modules:
        for name, shapes in ("fitted", FITTED), ("held out", HELD_OUT):
            ratios = [
                own[min(own, key=lambda tiling: tiling.microseconds(p))] / min(own.values())
                for p, own in timed(times, module, shapes)
            ]
            print_row(module.KERNEL.name, name, statistics.geometric_mean(ratios), max(ratios))


def fit(times, module):
    by_product = timed(times, module, FITTED)
    samples = [(functools.partial(t.microseconds, p), time) for p, own in by_product for t, time in own.items()]
    module.COSTS = fitted(module.COSTS, samples)
    print(module.__name__, module.COSTS)


if __name__ == "__main__":
    command, path, names = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
    if command == "measure":
        compile_all(jobs := jobs_of(module for module in ROW_COUNTS if module.KERNEL.name in names or not names))
        path.write_text(json.dumps(measure(jobs)))
    measured = json.loads(path.read_text())
    modules = [module for module in ROW_COUNTS if module.KERNEL.name in measured]
    for module in modules if command == "fit" else ():
        fit(measured, module)
    judge(measured, modules)
