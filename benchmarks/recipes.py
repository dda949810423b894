"""Every recipe that a checkpoint can bring, forward and backward, beside bf16 on a GPU.

Run: python benchmarks/recipes.py

Backward is the input's gradient, `gradient @ weight`, which depends on the scales alone.
"""

import statistics

import torch
import torch.nn.functional as F
from linear import LLAMA_8B, random, time_of
from timing import copies_for, print_header, print_machine, print_row

import float8
from float8 import Recipe

ROW_COUNTS = 1, 16, 64, 256, 1024, 4096
SCALES = {"Tensor": "tensor", "Row": "row", "128 x 128": "block", "1 x 128": (1, 128), "1 x 32 (MXFP8)": (1, 32)}
OTHER_DTYPES = {"e5m2": torch.float8_e5m2, "e4m3fnuz": torch.float8_e4m3fnuz}
WEIGHTS = {name: Recipe(granularity) for name, granularity in SCALES.items()}
WEIGHTS |= {f"Row, {name}": Recipe(dtype=dtype) for name, dtype in OTHER_DTYPES.items()}
FORWARD = {(name, "auto"): recipe for name, recipe in WEIGHTS.items()}
FORWARD |= {(name, mode): Recipe(SCALES[name], mode) for mode in ("none", "dynamic") for name in SCALES}
FORWARD |= {(name, "static"): Recipe(SCALES[name], "static") for name in ("Tensor", "Row")}
BACKWARD = {(name, ""): recipe for name, recipe in WEIGHTS.items()}


def forward_time(m, copies):
    x = random(m, copies[0].shape[1])
    return time_of(lambda w: F.linear(x, w), m, copies)


def backward_time(m, copies):
    gradient = random(m, len(copies[0]))
    return time_of(lambda w: gradient @ w, m, copies)


def copies_of(dense, recipe=None):
    input_scale = 0.01 if recipe and recipe.activations == "static" else None
    w = float8.quantize(dense, recipe, input_scale=input_scale) if recipe else dense
    return [w.clone() for _ in range(copies_for(dense.numel() if recipe else dense.nbytes))]


def sweep(time, recipes, shapes=LLAMA_8B, row_counts=ROW_COUNTS):
    title = f"{time.__name__.removesuffix('_time')}: speed-up over bf16 by rows, geometric mean (and lowest)"
    print_header(title, "Scales", "Activations", *row_counts)
    matrices = [random(*shape) for shape in shapes]

    def times(recipe):
        return zip(
            *([time(m, copies) for m in row_counts] for copies in (copies_of(each, recipe) for each in matrices)),
            strict=True,
        )

    bf16 = list(times(None))
    for names, recipe in recipes.items():
        ratios = [[b / a for a, b in zip(*pair, strict=True)] for pair in zip(times(recipe), bf16, strict=True)]
        print_row(*names, *(f"{statistics.geometric_mean(each):.2f} ({min(each):.2f})" for each in ratios))


if __name__ == "__main__":
    print_machine()
    with torch.no_grad():
        sweep(forward_time, FORWARD)
        sweep(backward_time, BACKWARD)
