"""Times a mixture in one launch with every tiling, and in steps, and shows how good the cost model's choices are.

Run: python benchmarks/feed_forward_tilings.py measure TIMES.json   on a GPU
     python benchmarks/feed_forward_tilings.py judge TIMES.json     anywhere, after changing a cost model
     python benchmarks/feed_forward_tilings.py fit TIMES.json       prints new COSTS. It needs scipy
"""

import functools
import json
import statistics
import sys
from pathlib import Path
from unittest import mock

import torch
from cost_fitting import fitted
from grouped_tilings import FP8, HOPPER, MODELS
from timing import graph_time, print_header, print_row

from float8.contract.building import compiler_pool
from float8.kernels.experts import mixture
from float8.kernels.experts.cuda import sm90_feed_forward as kernel
from float8.kernels.gemm.problem import Matmul, MatmulOptions, WeightLayout
from float8.kernels.runtime.cuda import compiler
from float8.quantized import Quantized
from float8.recipe import grid_shape
from float8.routing import Activation

ROWS_PER_EXPERT, SWIGLU, STEPS = (0.25, 1, 4, 8, 16, 24, 32, 48), Activation("silu", gated=True), "in steps"


def product(experts, rows, n, k, block):
    grid = grid_shape((n, k), block)
    layout = WeightLayout(n, FP8, (k, 1), True, (grid[1], 1), False, n * k, grid[0] * grid[1])
    return Matmul(HOPPER, (rows,), k, torch.bfloat16, (layout,), block, "auto", groups=experts, grouping="offsets")


def jobs():
    for experts, top_k, hidden, width in MODELS:
        for block in (1, 0), (128, 128):
            for tokens in {round(rows * experts / top_k) for rows in ROWS_PER_EXPERT} - {1, 2}:
                shapes = (2 * width, hidden), (hidden, width)
                yield kernel.Job(*(product(experts, tokens * top_k, *each, block) for each in shapes), top_k, SWIGLU)


def tilings(job):
    """Those that a group of the usual size fits, and does not leave mostly empty."""
    rows, blocks = job.up.rows_per_group, HOPPER.multiprocessors
    return [kernel.Tiling(*shape, blocks) for shape in kernel.SHAPES if rows - 1 <= shape[1] <= 16 + 2 * rows]


def label(job):
    return f"{job.up.groups} x {job.up.n} x {job.up.k} {job.up.block} {job.up.m}"


def planned(arguments, tiling):
    """The mixture with this tiling, or else in steps."""
    mixture._plan.cache_clear()
    with (
        mock.patch.object(mixture, "_one_launch_pays", lambda job: tiling != STEPS),
        mock.patch.object(kernel, "choose_tiling", lambda job: tiling),
    ):
        return mixture.plan(*arguments, SWIGLU, MatmulOptions("auto"))


def calls(job, codes):
    """The arguments for several routings, in which as many experts have rows as is usual."""
    stacks, tokens = [], job.up.m // job.top_k
    for p, part in zip((job.up, job.down), codes.split(job.up.groups * job.up.n * job.up.k), strict=False):
        qdata = part[: p.groups * p.n * p.k].view(p.groups, p.n, p.k)
        scale = (1 + torch.rand(grid_shape(qdata.shape, p.block), device="cuda")) * 1e-4
        stacks.append(mixture.Experts(Quantized(qdata, scale, p.block), None, None))
    x = torch.randn(tokens, job.up.k, dtype=torch.bfloat16, device="cuda")
    draws = [torch.rand(tokens, job.up.groups).topk(job.top_k) for _ in range(32)]
    draws.sort(key=lambda draw: abs(len(draw.indices.unique()) - job.up.active_groups))
    return [(x, ids.cuda(), weights.cuda(), *stacks) for weights, ids in draws[:3]]


def prepare():
    with compiler_pool() as pool:
        variants = {kernel.variant(job, tiling) for job in jobs() for tiling in tilings(job)}
        list(pool.map(lambda variant: compiler.compiled(variant, 90), variants))
    codes = torch.randn(3 * 14336 * 4096, dtype=torch.bfloat16, device="cuda").mul_(100).clamp_(-448, 448).to(FP8)
    codes = codes.view(torch.uint8).repeat(8).view(FP8)
    for job in jobs():
        arguments = calls(job, codes)
        yield label(job), arguments, {str(each): planned(arguments[0], each) for each in (STEPS, *tilings(job))}


def measure(prepared):
    return {
        name: {way: graph_time(lambda each, mix=mix: mix(*each), arguments, replays=3) for way, mix in ways.items()}
        for name, arguments, ways in prepared
    }


def judge(times):
    print_header("Time of the chosen way over the best one's", "Experts", "geometric mean", "worst")
    for experts, *_ in MODELS:
        ratios = []
        for job in (job for job in jobs() if job.up.groups == experts):
            tiling = min(tilings(job), key=lambda tiling: kernel.microseconds(job, tiling))
            own = times[label(job)]
            ratios.append(own[str(tiling) if mixture._one_launch_pays(job) else STEPS] / min(own.values()))
        print_row(experts, statistics.geometric_mean(ratios), max(ratios))


def fit(times):
    """To the first three models, so that the last one shows how it holds on other shapes."""
    ways = [(job, tiling) for job in jobs() if job.up.groups != MODELS[-1][0] for tiling in tilings(job)]
    samples = [(functools.partial(kernel.microseconds, job, t), times[label(job)][str(t)]) for job, t in ways]
    kernel.COSTS = fitted(kernel.COSTS, samples)
    print(kernel.COSTS)


if __name__ == "__main__":
    command, path = sys.argv[1], Path(sys.argv[2])
    if command == "measure":
        path.write_text(json.dumps(measure(prepare())))
    if command == "fit":
        fit(json.loads(path.read_text()))
    judge(json.loads(path.read_text()))
