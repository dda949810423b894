"""The portable GEMM on any NVIDIA GPU, with Hopper's own kernels and torch's scaled_mm disabled.

Run: python benchmarks/portable.py                      F.linear beside bf16 and a bare loop of mma.sync
     python benchmarks/portable.py measure TIMES.json   times every tiling, on a GPU
     python benchmarks/portable.py judge TIMES.json     how far the cost model's choices are from the best, anywhere
     python benchmarks/portable.py fit TIMES.json       prints new costs. It needs scipy
"""

import collections
import dataclasses
import functools
import json
import os
import statistics
import struct
import sys
from pathlib import Path

import torch
from cost_fitting import fitted
from linear import LLAMA_8B, SHAPE_NAMES, bf16_time, linear_time, random, weights
from timing import graph_time, print_header, print_machine, print_row

import float8
from float8 import Recipe
from float8.contract.building import compiler_pool
from float8.kernels.gemm import activations
from float8.kernels.gemm.cuda import mma_gemm
from float8.kernels.gemm.problem import Matmul, Operands, WeightLayout
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch
from float8.kernels.runtime.device import Device, describe
from float8.quantized import Quantized
from float8.recipe import grid_shape

FP8, FITTED, HELD_OUT = torch.float8_e4m3fn, LLAMA_8B, [(3072, 3072), (18944, 3584)]
BARE_LOOP = """
#include "mma.cuh"
struct Arguments { const uint4* operands; float* out; };
extern "C" __global__ void __launch_bounds__(256) bare_loop(const Arguments a) {
  uint4 left[4], right[2];
  for (int i = 0; i < 6; ++i) (i < 4 ? left[i] : right[i - 4]) = a.operands[256 * i + threadIdx.x];
  float all_sums[16][4] = {};
#pragma unroll 1
  for (int turn = 0; turn < TURNS; ++turn) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      auto& sums = all_sums[i];
      const uint4 w = left[i / 4], x = right[i / 2 % 2];
      MMA(SHAPE, TYPES, w.x, w.y, w.z, w.w, i % 2 ? x.x : x.z, i % 2 ? x.y : x.w);
    }
    // A GPU that emulates fp8 would otherwise multiply only once, before the loop.
    for (uint4& x : right) x.x ^= SIGNS, x.z ^= SIGNS;
    if (SIGNS == SIGN_BITS) for (uint4& x : right) x.y ^= SIGNS, x.w ^= SIGNS;
  }
  float total = 0;
  for (auto& sums : all_sums) total += sums[0] + sums[1] + sums[2] + sums[3];
  a.out[256 * blockIdx.x + threadIdx.x] = total;
}
"""
TURNS = 2000


def bare_variant(is_fp8):
    shape, types, signs = ("m16n8k32", "e4m3.e4m3", "SIGN_BITS") if is_fp8 else ("m16n8k16", "bf16.bf16", "0")
    macros = {"DENSE": torch.bfloat16, "FP8": FP8, "SHAPE": f'"{shape}"', "TYPES": f'"{types}"', "SIGNS": signs}
    return compiler.variant("bare_loop", TURNS=TURNS, **macros)._replace(edited_files=(("bare_loop.cu", BARE_LOOP),))


def bare_rate(is_fp8):
    """TFLOP/s of the instruction alone, on random operands in registers."""
    operands = random(6 * 256 * 16).to(FP8 if is_fp8 else torch.bfloat16)
    device = describe(operands.device)
    blocks = 2 * device.multiprocessors
    out, launch = torch.empty(blocks * 256, device="cuda"), Launch(bare_variant(is_fp8), device, blocks, 256)
    time = graph_time(lambda _: launch(struct.pack("PP", operands.data_ptr(), out.data_ptr())), least_calls=2)
    return 2 * blocks * 8 * TURNS * 16 * 16 * 8 * (32 if is_fp8 else 16) / time / 1e6


def compare():
    os.environ["FLOAT8_DISABLED_KERNELS"] = "sm90_*,scaled_mm*"
    print_header("F.linear: µs of float8 / bf16", "Scales", "M", *SHAPE_NAMES, "speed-up")
    for granularity in "row", "block":
        for m in 32, 64, 128, 512, 4096:
            times = [(linear_time(m, weights(*s, Recipe(granularity))), bf16_time(m, *s)) for s in LLAMA_8B]
            cells = (f"{ours:.1f} / {bf16:.1f}" for ours, bf16 in times)
            print_row(granularity, m, *cells, statistics.geometric_mean(bf16 / ours for ours, bf16 in times))

    os.environ["FLOAT8_DISABLED_KERNELS"] += ",dequantize_matmul"
    print_header("F.linear at 4,096 rows: TFLOP/s", "Kernel", "Scales", *SHAPE_NAMES, "bare loop", "share")
    for mode in "none", "dynamic":
        bare = bare_rate(mode == "dynamic")
        for recipe in Recipe("row", mode), Recipe("block", mode):
            rates = [2 * 4096 * n * k / linear_time(4096, weights(n, k, recipe)) / 1e6 for n, k in LLAMA_8B]
            kernel = float8.explain(random(4096, 4096), weights(4096, 4096, recipe)[0]).kernel
            share = f"{statistics.geometric_mean(rates) / bare:.0%}"
            print_row(kernel, recipe.granularity, *map(round, rates), round(bare), share)


def products(device, shapes):
    """Each with a kernel."""
    for n, k in shapes:
        for block in (1, 0), (128, 128):
            layout = WeightLayout(n, FP8, (k, 1), True, (grid_shape((n, k), block)[1], 1), False)
            for m in 64, 128, 333, 1024, 4096:
                p = Matmul(device, (m,), k, torch.bfloat16, (layout,), block, "none")
                jobs = (p, mma_gemm.MIXED), (dataclasses.replace(p, activations="dynamic"), mma_gemm.FP8)
                yield from ((p, kernel) for p, kernel in jobs if not kernel.refusal(p))


def label(p, kernel):
    return f"{kernel.name} {p.m} x {p.n} x {p.k} {p.block}"


def plausible(p, kernel):
    estimates = {tiling: tiling.microseconds(p) for tiling in kernel.tilings if tiling.fits(p)}
    return [tiling for tiling, time in estimates.items() if time < 2 * min(estimates.values())]


def measure():
    """The product alone: x is already in the form that the kernel takes."""
    device = describe(torch.device("cuda", 0))
    jobs = list(products(device, FITTED + HELD_OUT))
    variants = {kernel.variant(p, tiling) for p, kernel in jobs for tiling in plausible(p, kernel)}
    with compiler_pool() as pool:
        list(pool.map(lambda variant: compiler.compiled(variant, device.capability), variants))
    times = collections.defaultdict(dict, device=device[1:])
    for p, kernel in jobs:
        x, copies = random(p.m, p.k), weights(p.n, p.k, Recipe("block" if p.has_block_scales else "row"))
        x = activations.quantized(p, x, None) if kernel.multiplies_fp8 else x
        operands = [Operands(x, (Quantized(w.qdata, w.scale, p.block),)) for w in copies[: 1 if p.m > 512 else None]]
        for tiling in plausible(p, kernel):
            times[label(p, kernel)][str(tiling)] = graph_time(kernel.run(p, tiling), operands, replays=3)
    return times


def timed(times, shapes):
    """Each product with its kernel, and the times of its tilings."""
    for p, kernel in products(Device(torch.device("cuda", 0), *times["device"]), shapes):
        own = times[label(p, kernel)]
        yield p, kernel, {tiling: own[str(tiling)] for tiling in kernel.tilings if str(tiling) in own}


def judge(times):
    print_header("Time of the chosen tiling over the best one's", "Kernel", "Shapes", "geometric mean", "worst")
    for name, shapes in ("fitted", FITTED), ("held out", HELD_OUT):
        ratios = collections.defaultdict(list)
        for p, kernel, own in timed(times, shapes):
            ratios[kernel.name].append(own[min(own, key=lambda tiling: tiling.microseconds(p))] / min(own.values()))
        for kernel_name, each in ratios.items():
            print_row(kernel_name, name, statistics.geometric_mean(each), max(each))


def fit(times, kernel, costs_name):
    by_product = [(p, own) for p, its_kernel, own in timed(times, FITTED) if its_kernel is kernel]
    samples = [(functools.partial(t.microseconds, p), time) for p, own in by_product for t, time in own.items()]
    setattr(mma_gemm, costs_name, fitted(getattr(mma_gemm, costs_name), samples))
    print(costs_name, "=", getattr(mma_gemm, costs_name))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print_machine()
        sys.exit(compare())
    command, path = sys.argv[1], Path(sys.argv[2])
    if command == "measure":
        path.write_text(json.dumps(measure()))
    measured = json.loads(path.read_text())
    if command == "fit":
        fit(measured, mma_gemm.MIXED, "MIXED_COSTS")
        fit(measured, mma_gemm.FP8, "FP8_COSTS")
    judge(measured)
