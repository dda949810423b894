"""Times every tiling of the grouped products, and shows how far the cost models' choices are from the best.

Run: python benchmarks/grouped_tilings.py measure TIMES.json   on a GPU
     python benchmarks/grouped_tilings.py judge TIMES.json     anywhere, after changing a cost model
     python benchmarks/grouped_tilings.py fit TIMES.json       prints new GROUPED_COSTS. It needs scipy
"""

import collections
import functools
import json
import statistics
import sys
from pathlib import Path

import torch
from cost_fitting import fitted
from timing import graph_time, print_header, print_row

from float8 import routing
from float8.contract.building import compiler_pool
from float8.kernels import dispatch
from float8.kernels.gemm import activations
from float8.kernels.gemm.cuda import decode, sm90, sm90_gemm, sm90_mixed_gemm
from float8.kernels.gemm.problem import Matmul, Operands, WeightLayout
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.device import Device
from float8.quantized import Quantized
from float8.recipe import grid_shape

FP8, HOPPER = torch.float8_e4m3fn, Device(torch.device("cuda", 0), 90, 132)
MODELS = [(128, 8, 2048, 768), (8, 2, 4096, 14336), (64, 6, 2048, 1408), (32, 4, 2880, 2880)]  # as in experts.py
TOKENS = (1, 2, 4, 16, 64, 128, 256, 512, 1024, 4096)
KERNELS = [kernel for kernel in dispatch.MATMULS if kernel.tilings and None not in kernel.groupings]


def products():
    """Each with its top-k."""
    for experts, top_k, hidden, width in MODELS:
        for n, k in (2 * width, hidden), (hidden, width):
            for block in (1, 0), (128, 128):
                grid = grid_shape((n, k), block)
                layout = WeightLayout(n, FP8, (k, 1), True, (grid[1], 1), False, n * k, grid[0] * grid[1])
                for tokens, grouping in [(t, "offsets") for t in TOKENS[1:]] + [(t, "ids") for t in TOKENS[:3]]:
                    rows = (tokens * top_k, 1) if grouping == "ids" else (tokens * top_k,)
                    stack = {"groups": experts, "grouping": grouping}
                    yield top_k, Matmul(HOPPER, rows, k, torch.bfloat16, (layout,), block, "auto", **stack)


def choices(p):
    for kernel in KERNELS:
        if dispatch.refusal(kernel, p) is None and (kernel is not decode.GROUPED or p.rows_per_group < 24):
            tilings = decode.candidates(p) if kernel is decode.GROUPED else sm90.grouped_candidates(p, kernel.tilings)
            fitting = [t for t in tilings if min(64, p.rows_per_group / 2) <= t.shape[0]]
            yield from ((kernel, tiling) for tiling in fitting)


def label(p, kernel=None, tiling=None):
    return f"{kernel.name} {tiling}" if kernel else f"{p.groups} x {p.n} x {p.k} {p.block} {p.m} {p.grouping}"


def measure():
    """The product alone: x is already in the form that the kernel takes."""
    variants = {kernel.variant(p, tiling) for _, p in products() for kernel, tiling in choices(p)}
    with compiler_pool() as pool:
        list(pool.map(lambda variant: compiler.compiled(variant, 90), variants))
    codes = torch.randn(8 * 28672 * 4096, dtype=torch.bfloat16, device="cuda").mul_(100).clamp_(-448, 448).to(FP8)
    times = collections.defaultdict(dict)
    for top_k, p in products():
        scale = torch.rand(grid_shape((p.groups, p.n, p.k), p.block), device="cuda")
        weight = Quantized(codes[: p.groups * p.n * p.k].view(p.groups, p.n, p.k), scale, p.block)
        x, tokens = torch.randn(p.m, p.k, dtype=p.dtype, device="cuda"), p.m // top_k
        draws = [torch.rand(tokens, p.groups, device="cuda").topk(top_k).indices for _ in range(max(2, 12 // tokens))]
        groupings = [
            {"ids": ids.view(-1, 1)} if p.grouping == "ids" else {"offsets": routing.sort_by_expert(ids, p.groups)[1]}
            for ids in draws
        ]
        forms = {False: x, True: activations.quantized(p, x, None)}
        for kernel, tiling in choices(p):
            operands = [Operands(forms[kernel.multiplies_fp8], (weight,), **each) for each in groupings]
            times[label(p)][label(p, kernel, tiling)] = graph_time(kernel.run(p, tiling), operands, replays=3)
    return times


def timed(times, p):
    """The kernel, the tiling and the time of each choice that was measured."""
    return [(*each, times[label(p)][label(p, *each)]) for each in choices(p) if label(p, *each) in times[label(p)]]


def judge(times):
    ratios = collections.defaultdict(list)
    for _, p in products():
        for name in {kernel.name for kernel, _ in choices(p)}:
            own = {tiling: time for kernel, tiling, time in timed(times, p) if kernel.name == name}
            chosen = min(own, key=lambda tiling: tiling.microseconds(p))
            ratios[name, p.grouping].append(own[chosen] / min(own.values()))
    print_header("Time of the chosen tiling over the best one's", "Kernel", "By", "geometric mean", "worst")
    for key, each in sorted(ratios.items()):
        print_row(*key, statistics.geometric_mean(each), max(each))


def fit(times, module):
    """To the first three models, so that the last one shows how it holds on other shapes."""
    samples = [
        (functools.partial(tiling.grouped_microseconds, p), time)
        for _, p in products()
        for kernel, tiling, time in timed(times, p)
        if kernel is module.GROUPED and p.groups != MODELS[-1][0]
    ]
    module.GROUPED_COSTS = fitted(module.GROUPED_COSTS, samples)
    print(module.__name__, module.GROUPED_COSTS)


if __name__ == "__main__":
    command, path = sys.argv[1], Path(sys.argv[2])
    if command == "measure":
        path.write_text(json.dumps(measure()))
    for module in (sm90_gemm, sm90_mixed_gemm) if command == "fit" else ():
        fit(json.loads(path.read_text()), module)
    judge(json.loads(path.read_text()))
