"""The casts of the backward pass against the memory's speed, and one layer's two passes beside bf16, on a GPU.

Run: python benchmarks/gradients.py
"""

import functools

import torch
import torch.nn.functional as F
from timing import copies_for, graph_time, print_header, print_machine, print_row, wall_time
from torch import nn

import float8
from float8.kernels.gradients import QUANTIZE_COLUMNS, QUANTIZE_SCALED_ROWS, TRANSPOSE
from float8.kernels.gradients.problems import QuantizeColumns, QuantizeScaledRows, Transpose

TOKENS, FP8 = 8192, torch.float8_e4m3fn
LLAMA = (1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)
EXPERTS = {"Qwen3-30B-A3B": (128, 8, 1536, 2048), "Mixtral-8x7B": (8, 2, 28672, 4096)}  # experts, chosen, N and K

randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def casts():
    print_header(f"Casts of {TOKENS} rows", "Cast", "Columns", "µs", "TB/s, of all its passes")
    for columns in 1024, 4096, 14336:
        xs = [randn(TOKENS, columns) for _ in range(copies_for(TOKENS * columns))]
        factors, row_scale = (1e-4 * torch.rand(size, device="cuda") for size in (columns, TOKENS))
        kinds = {  # each operation, its calls, and the bytes that it moves for a value
            "Transpose": (TRANSPOSE, [Transpose(x.to(FP8), row_scale) for x in xs], 2),
            "Rows": (QUANTIZE_SCALED_ROWS, [QuantizeScaledRows(x, FP8, factors) for x in xs], 3),
            "Columns": (QUANTIZE_COLUMNS, [QuantizeColumns(x, FP8) for x in xs], 5),
            "Rows and columns": (QUANTIZE_COLUMNS, [QuantizeColumns(x, FP8, factors) for x in xs], 6),
        }
        for name, (operation, calls, size) in kinds.items():
            time = graph_time(operation, calls, least_calls=10)
            print_row(name, columns, time, size * TOKENS * columns / time / 1e6)


def both_passes(name, product, dense, rows):
    x, grad = randn(rows, dense.shape[-1]).requires_grad_(), randn(rows, dense.shape[-2])

    def microseconds(weight):
        inputs = (x, weight) if weight.requires_grad else x
        return wall_time(lambda: torch.autograd.grad(product(x, weight), inputs, grad), calls=10)

    for trains in False, True:
        layer = nn.ParameterList([nn.Parameter(float8.quantize(dense), trains)])
        bf16, forward_only = microseconds(nn.Parameter(dense, trains)), microseconds(layer[0])
        float8.set_gradients(layer, "fp8")
        print_row(name, "Trains" if trains else "Frozen", bf16, bf16 / forward_only, bf16 / microseconds(layer[0]))


def layers():
    print_header(f"Both passes on {TOKENS} tokens", "Weight", "", "bf16, µs", "float8's speed-up", "With set_gradients")
    for n, k in LLAMA:
        both_passes(f"{n} x {k}", F.linear, randn(n, k), TOKENS)
    for name, (experts, chosen, n, k) in EXPERTS.items():
        offsets = torch.randint(experts, (TOKENS * chosen,), device="cuda").bincount(minlength=experts).cumsum(0).int()
        product = functools.partial(lambda x, w, offsets: F.grouped_mm(x, w.mT, offs=offsets), offsets=offsets)
        both_passes(f"{name}'s gate and up", product, randn(experts, n, k), TOKENS * chosen)


if __name__ == "__main__":
    print_machine()
    casts()
    layers()
