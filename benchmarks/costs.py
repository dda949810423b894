"""Times every plausible tiling of every GPU kernel, judges the cost model's choices, and fits its constants.

Run: python benchmarks/costs.py measure TIMES.json   on a GPU, which takes three minutes on a Hopper
     python benchmarks/costs.py judge TIMES.json     anywhere, after changing the model or a list of tilings
     python benchmarks/costs.py fit TIMES.json       prints the card's Rates, and Costs to go with them. It needs scipy
     python benchmarks/costs.py prune TIMES.json     lists the tilings that win nowhere by 3%

In place of TIMES.json, the last three also take a text file that holds the output of `float8 check --speed`.
"""

import collections
import dataclasses
import functools
import itertools
import json
import math
import statistics
import sys
from pathlib import Path

import torch
from timing import copies_for, graph_time, print_header, print_row

from float8.contract import cards, report
from float8.contract.registry import compiler_pool
from float8.kernels import casts, costs
from float8.kernels.experts.mixture import MIXTURE
from float8.kernels.experts.problems import Experts, Mixture
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.contract.speeds import weight_spec
from float8.kernels.gemm.problem import MatmulOptions, Operands
from float8.kernels.runtime import dry_run
from float8.kernels.runtime.device import Device, Rates, describe
from float8.kernels.specs import TensorSpec
from float8.recipe import Quantized
from float8.reference import routing

FP8, SWIGLU = torch.float8_e4m3fn, routing.Activation("silu", gated=True)
ROW, BLOCK = (1, 0), (128, 128)
# N x K. Those that are held out show how the model does on shapes that it was not fitted to.
SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1024, 4096), (2048, 2048), (10240, 8192)]
HELD_OUT_SHAPES = [(3072, 3072), (12288, 4096), (18944, 3584), (3584, 18944)]
ROW_COUNTS = (1, 8, 16, 32, 48, 64, 100, 128, 160, 200, 256, 333, 512, 1024, 2048, 4096, 8192)
FEWER_ROW_COUNTS = (1, 16, 64, 128, 333, 1024)
# Experts, top-k, hidden size and each expert's width. The last one is held out.
MIXTURES = [(128, 8, 2048, 768), (8, 2, 4096, 14336), (64, 6, 2048, 1408), (512, 10, 2048, 512), (32, 4, 2880, 2880)]
PULL = 0.02  # In a fit, moving a constant by a factor of e counts as an error of this much in one time.
# Capability, multiprocessors, megahertz, bytes a microsecond, and whether it is a GeForce.
OTHER_CARDS = [
    *(card[1:] for card in cards.CARDS.values()),
    (89, 24, 2460, 0.27e6, True),  # RTX 4060
    (100, 148, 1965, 8e6, False),  # B200
    (120, 170, 2407, 1.79e6, True),  # RTX 5090
]


def problems(device):
    """Yields each one's label, operation and specs, and whether it is held out."""
    x, auto = TensorSpec((), (), torch.bfloat16, device), MatmulOptions("auto")
    layouts = [(ROW, False), (BLOCK, False), ((1, 32), False), ((1, 128), False), ((0, 1), True)]
    for (n, k), (block, is_transposed) in itertools.product(SHAPES + HELD_OUT_SHAPES, layouts):
        weight = weight_spec(x, block, n, k, is_transposed=is_transposed)
        for m in ROW_COUNTS if block in (ROW, BLOCK) else FEWER_ROW_COUNTS:
            specs = Operands(x.new(m, k), (weight,), options=auto)
            yield f"{m} x {n} x {k} {block}", MATMUL, specs, (n, k) in HELD_OUT_SHAPES
    for (experts, top_k, hidden, width), block in itertools.product(MIXTURES, (ROW, BLOCK)):
        stacks = [Experts(weight_spec(x, block, experts, *each)) for each in ((2 * width, hidden), (hidden, width))]
        is_held_out = experts == MIXTURES[-1][0]
        by_rows = {round(rows * experts / top_k) for rows in (1, 4, 8, 16, 24, 32, 48, 64)}
        for tokens in sorted(by_rows | {1, 2, 4, 16, 64, 128, 256, 512, 1024, 4096}):
            choices = x.new(tokens, top_k, dtype=torch.int64), x.new(tokens, top_k)
            mixture = Mixture(x.new(tokens, hidden), *choices, *stacks, SWIGLU, auto)
            yield f"{tokens} tokens, {experts} experts {block}", MIXTURE, mixture, is_held_out
            for grouping in ("offsets", "ids") if tokens <= 4 else ("offsets",):
                for specs in mixture.products(grouping):
                    _, n, k = specs.weights[0].qdata.shape
                    yield f"{tokens * top_k} x {n} x {k} {block}, {experts} by {grouping}", MATMUL, specs, is_held_out


def in_the_form_for(kernel, specs):
    """A kernel for fp8 x is timed with quantizing it, but for experts, whose x a mixture's other steps quantize."""
    if not kernel.arithmetic.fp8_run:
        return specs
    specs = specs._replace(options=MatmulOptions("dynamic"))
    rows = weight_spec(specs.x, (1, specs.weights[0].block[1]), *specs.x.shape)
    return specs._replace(x=rows, dtype=specs.x.dtype) if specs.offsets else specs


def ways(operation, specs):
    """Yields each way's label, kernel, tiling and problem."""
    for kernel in operation.kernels:
        problem = operation.describe(in_the_form_for(kernel, specs))
        if (kernel.tilings or operation is MIXTURE) and operation.refusal(kernel, problem) is None:
            for tiling in kernel.tilings or [None]:
                if tiling is None or tiling.fits(problem):
                    yield f"{kernel.name} {tiling}", kernel, tiling, problem


def estimate(kernel, tiling, problem):
    return (tiling or kernel).microseconds(problem)


def plausible(operation, specs):
    """The ways that might be their kernel's best, of kernels that might matter."""
    estimates = {way: estimate(*way[1:]) for way in ways(operation, specs)}
    for way, time in estimates.items():
        own_best = min(other for (_, kernel, *_), other in estimates.items() if kernel is way[1])
        if time < 1.5 * own_best and time < 3 * min(estimates.values()):
            yield way


@functools.cache
def codes():
    some = torch.randn(2**28, dtype=torch.bfloat16, device="cuda").mul_(100).clamp_(-448, 448).to(FP8)
    return some.view(torch.uint8).repeat(6).view(FP8)


def random_weight(spec, start):
    qdata = codes()[start : start + spec.qdata.numel()].as_strided(spec.qdata.shape, spec.qdata.strides)
    scale = (1 + torch.rand(spec.scale.numel(), device="cuda")) * 1e-4
    return Quantized(qdata, scale.as_strided(spec.scale.shape, spec.scale.strides), spec.block)


def routings(experts, tokens, top_k):
    """A few in which as many experts have rows as is usual."""
    usual, count = experts * (1 - (1 - 1 / experts) ** (tokens * top_k)), max(2, 12 // tokens)
    draws = [torch.rand(tokens, experts).topk(top_k) for _ in range(24 if tokens < 300 else count)]
    draws.sort(key=lambda draw: abs(len(draw.indices.unique()) - usual))
    return [(draw.indices.cuda(), draw.values.bfloat16().cuda()) for draw in draws[:count]]


def calls(specs):
    """Enough of them that L2 never holds the next one's weights."""
    x = torch.randn(specs.x.shape, dtype=specs.x.dtype, device="cuda")
    if isinstance(specs, Mixture):
        up = random_weight(specs.up.weight, 0)
        stacks = Experts(up), Experts(random_weight(specs.down.weight, up.qdata.numel()))
        return [Mixture(x, *each, *stacks) for each in routings(len(up.qdata), *specs.ids.shape)]
    (spec,), size = specs.weights, specs.weights[0].qdata.numel()
    if not (specs.offsets or specs.ids):
        return [Operands(x, (random_weight(spec, i * size),)) for i in range(2 if len(x) > 512 else copies_for(size))]
    call, experts = Operands(x, (random_weight(spec, 0),)), spec.qdata.shape[0]
    top_k = next(each[1] for each in MIXTURES if each[0] == experts)
    draws = [ids for ids, _ in routings(experts, (specs.ids.numel() if specs.ids else len(x)) // top_k, top_k)]
    if specs.ids:
        return [call._replace(ids=ids.view(specs.ids.shape)) for ids in draws]
    return [call._replace(offsets=routing.sort_by_expert(ids, experts)[1]) for ids in draws]


def measure():
    device = describe(torch.device("cuda", 0))
    jobs = [(label, op, specs, list(plausible(op, specs))) for label, op, specs, _ in problems(device)]
    plans = (
        functools.partial(op.prepare, kernel, p, tiling) for _, op, _, each in jobs for _, kernel, tiling, p in each
    )
    with compiler_pool() as pool:
        list(pool.map(lambda launch: launch.build(), {need for plan in plans for need in dry_run.needed_by(plan)}))
    times = collections.defaultdict(dict)
    for label, operation, specs, own_ways in jobs:
        wide = calls(specs)
        for name, kernel, tiling, problem in own_ways:
            given = wide
            if getattr(problem, "x_is_fp8", False):
                rows = Quantized(*casts.quantize(wide[0].x, block := (1, problem.block[1]), FP8), block)
                given = [call._replace(x=rows) for call in wide]
            repeats = min(24, int(250 / estimate(kernel, tiling, problem)) + 1)
            times[label][name] = graph_time(operation.prepare(kernel, problem, tiling), given, repeats, replays=3)
    return {"device": device[1:6], "times": times}


def read(text):
    """Returns the device, and each problem's operation and specs, whether it is held out, and its ways with times."""
    timed = []
    if not text.startswith("{"):
        device, results = report.read(text)
        for operation, case, times, _ in results:
            problem = operation.describe(case.specs)
            timed.append((operation, case.specs, False, [(*way, problem, time) for way, time in times.items()]))
        return device, timed
    measured = json.loads(text)
    device = Device(torch.device("cuda", 0), *measured["device"])
    for label, operation, specs, is_held_out in problems(device):
        if times := measured["times"].get(label):
            own_ways = [(*way[1:], times[way[0]]) for way in ways(operation, specs) if way[0] in times]
            timed.append((operation, specs, is_held_out, own_ways))
    return device, timed


def chosen_time(group):
    """Takes one kernel's ways. Its choice has no time only if the model has changed since the measurement."""
    kernel, _, problem, _ = group[0]
    tiling = kernel.best_tiling(problem)
    return min(group, key=lambda way: (way[1] != tiling, estimate(*way[:3])))[3]


def judge(device, timed):
    ratios = collections.defaultdict(list)
    for operation, specs, is_held_out, own_ways in timed:
        by_kernel = collections.defaultdict(list)
        for way in own_ways:
            by_kernel[way[0].name].append(way)
        for name, group in by_kernel.items():
            if group[0][1]:
                best = min(way[3] for way in group)
                ratios[name, is_held_out].append(chosen_time(group) / best)
        able = [kernel.name for kernel in operation.ranked(operation.describe(specs)) if kernel.name in by_kernel]
        if able:
            best = min(way[3] for name in able for way in by_kernel[name])
            ratios[f"any kernel of {operation.name}", is_held_out].append(chosen_time(by_kernel[able[0]]) / best)
    print_header("The chosen way's time over the best one's", "Kernel", "Mean", "Mean, held out", "Worst")
    for name in sorted({name for name, _ in ratios}):
        means = (
            f"{statistics.geometric_mean(each):.3f}" if each else ""
            for each in (ratios[name, False], ratios[name, True])
        )
        print_row(name, *means, max(ratios[name, False] + ratios[name, True]))


def prune(device, timed):
    """Lists tilings that can all go with no problem getting 3% slower, as measured or as estimated for other cards."""
    contests = collections.defaultdict(list)  # For each kernel, its tilings' times on each problem.

    def add(own_ways):
        for kernel, group in itertools.groupby(own_ways, key=lambda way: way[0]):
            contests[kernel].append({tiling: time for _, tiling, _, time in group})

    for *_, own_ways in timed:
        add(own_ways)
    for card in OTHER_CARDS:
        for _, operation, specs, _ in problems(Device(torch.device("cuda", 0), *card)):
            add((*way[1:], estimate(*way[1:])) for way in ways(operation, specs))

    def loss(kernel, kept):
        bests = ((min(times.values()), [times[each] for each in kept & times.keys()]) for times in contests[kernel])
        return max(min(remaining, default=math.inf) / best for best, remaining in bests)

    for kernel in contests:
        kept = set(kernel.tilings)
        while losses := {tiling: loss(kernel, kept - {tiling}) for tiling in kernel.tilings if tiling in kept}:
            if losses[idlest := min(losses, key=losses.get)] >= 1.03:
                break
            kept.remove(idlest)
            print(kernel.name, idlest)


def least_squares(errors, start):
    """Fits positive constants by their logarithms. Those on which the times say little stay near their start."""
    import numpy as np
    from scipy import optimize

    def residuals(logarithms):
        return np.concatenate([errors(np.multiply(start, np.exp(logarithms)).tolist()), PULL * logarithms])

    found = optimize.least_squares(residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.03).x
    return [float(f"{value:.3g}") for value in np.multiply(start, np.exp(found))]


def fit_rates(device, own_ways):
    """Fits the tensor cores' rates to the products with many rows, whose time is mostly theirs."""
    large = [way for way in own_ways if way[2].rows_per_group >= 2048 and estimate(*way[:3]) < math.inf]

    def errors(rates):
        card = device._replace(fitted_rates=Rates(*rates))
        return [
            math.log(estimate(kernel, tiling, dataclasses.replace(problem, device=card)) / time)
            for kernel, tiling, problem, time in large
        ]

    return Rates(*least_squares(errors, device.rates))


def fit_costs(device, contests):
    """Ways near their kernel's best weigh most, and their order more than their level."""
    import numpy as np

    works, times, groups = [], [], []
    for index, own_ways in enumerate(contests):
        for kernel, tiling, problem, time in own_ways:
            if tiling:
                works.append(tiling.work(dataclasses.replace(problem, device=device)))
                times.append(time), groups.append(f"{index} {kernel.name}")
    work, times, groups = costs.Work(*np.array(works).T), np.array(times), np.unique(groups, return_inverse=True)[1]
    best = np.full(groups.max() + 1, np.inf)
    np.minimum.at(best, groups, times)
    weights = (best[groups] / times) ** 2

    def errors(constants):
        error = np.log(costs.microseconds(work, device, costs.Costs(*constants)) / times)
        level = np.bincount(groups, weights * error) / np.bincount(groups, weights)
        return np.sqrt(weights) * (error - level[groups] / 2)

    return costs.Costs(*least_squares(errors, costs.COSTS))


def fit(device, timed):
    """Prints constants for kernels/runtime/device.py and kernels/costs.py."""
    contests = [own_ways for operation, _, is_held_out, own_ways in timed if operation is MATMUL and not is_held_out]
    rates = fit_rates(device, [way for own_ways in contests for way in own_ways])
    print(rates)
    print(fit_costs(device._replace(fitted_rates=rates), contests))


if __name__ == "__main__":
    command, path = sys.argv[1], Path(sys.argv[2])
    if command == "measure":
        path.write_text(json.dumps(measure()))
    {"fit": fit, "prune": prune}.get(command, judge)(*read(path.read_text("utf-8")))
