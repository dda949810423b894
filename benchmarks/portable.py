"""The portable GEMM on any NVIDIA GPU, with Hopper's own kernels and torch's scaled_mm disabled.

It times F.linear beside bf16 and a bare loop of mma.sync. Run: python benchmarks/portable.py
"""

import os
import statistics
import struct

import torch
from linear import LLAMA_8B, SHAPE_NAMES, bf16_time, linear_time, random, weights
from timing import graph_time, print_header, print_machine, print_row

import float8
from float8 import Recipe
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch
from float8.kernels.runtime.device import describe

FP8 = torch.float8_e4m3fn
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
      if constexpr (IS_FP8) multiply_fp8(sums, w, i % 2 ? x.x : x.z, i % 2 ? x.y : x.w);
      else MMA("m16n8k16", "bf16.bf16", w.x, w.y, w.z, w.w, i % 2 ? x.x : x.z, i % 2 ? x.y : x.w);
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
    macros = {"DENSE": torch.bfloat16, "FP8": FP8, "IS_FP8": is_fp8, "SIGNS": "SIGN_BITS" if is_fp8 else "0"}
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
    capability = describe(torch.device("cuda", 0)).capability
    for mode in ("none", "dynamic") if capability >= 89 else ("none",):
        bare = bare_rate(mode == "dynamic")
        recipes = [Recipe("row", mode), Recipe("block", mode)]
        if mode == "dynamic" and capability in (89, 120, 121):
            recipes.append(Recipe((1, 32), mode))
        for recipe in recipes:
            rates = [2 * 4096 * n * k / linear_time(4096, weights(n, k, recipe)) / 1e6 for n, k in LLAMA_8B]
            kernel = float8.explain(random(4096, 4096), weights(4096, 4096, recipe)[0]).kernel
            share = f"{statistics.geometric_mean(rates) / bare:.0%}"
            print_row(kernel, recipe.granularity, *map(round, rates), round(bare), share)


if __name__ == "__main__":
    print_machine()
    compare()
