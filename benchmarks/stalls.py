"""How long prompts of new lengths wait for kernels to compile, from an empty kernel cache.

Run: python benchmarks/stalls.py [--shuffled]

Only the products of one Llama-3-8B layer run, so prompts follow each other far sooner than a whole model's would.
"""

import functools
import math
import os
import random
import sys
import tempfile

import torch
import torch.nn.functional as F
from timing import precompiling_threads, print_header, print_machine, print_row, wait_for_precompiling, wall_time

import float8

SHAPES = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)]
LONGEST, STALL_SECONDS = 4096, 0.05


def speed_while_compiling():
    """Returns an eager one-row product's speed over bf16, from its first call until the background has compiled."""
    dense = torch.randn(SHAPES[0], dtype=torch.bfloat16, device="cuda")
    w, x = float8.quantize(dense, float8.Recipe("block")), dense[:1].clone()
    F.linear(x, dense), F.linear(x, w)
    rounds = []
    while precompiling_threads():
        rounds.append([wall_time(functools.partial(F.linear, x, each), 200, 1, warm_up=False) for each in (dense, w)])
    return sum(bf16 for bf16, _ in rounds) / sum(fp8 for _, fp8 in rounds) if rounds else math.nan


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["FLOAT8_CACHE_DIR"]:
        weights = [float8.quantize(torch.randn(shape, dtype=torch.bfloat16, device="cuda")) for shape in SHAPES]
        inputs = [torch.randn(LONGEST, k, dtype=torch.bfloat16, device="cuda") for _, k in SHAPES]

        def seconds(length):
            products = [(x[:length], w) for x, w in zip(inputs, weights, strict=True)]
            return wall_time(lambda: [F.linear(*each) for each in products], rounds=1, warm_up=False) / 1e6

        lengths = list(range(1, LONGEST + 1))
        if "--shuffled" in sys.argv:
            random.Random(0).shuffle(lengths)
        first, *later = map(seconds, lengths)
        wait_for_precompiling()
        speed = speed_while_compiling()
    stalls = [time for time in later if time > STALL_SECONDS]
    print_header(
        f"Every length up to {LONGEST}, in seconds", "first call", "later stalls", "their sum", "all later calls"
    )
    print_row(first, len(stalls), float(sum(stalls)), sum(later))
    print(f"\nOne row while kernels compile: {speed:.2f}x bf16's speed")
