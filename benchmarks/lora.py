"""Stochastic rounding and LoRA merges on a GPU, beside comfy-kitchen. Run: python benchmarks/lora.py"""

import comfy_kitchen
import torch
from timing import graph_time, print_header, print_machine, print_row

import float8

E4M3 = torch.float8_e4m3fn


def comfy_round(x):
    return comfy_kitchen.stochastic_rounding_fp8(x, torch.randint(256, x.shape, dtype=torch.uint8, device="cuda"), E4M3)


def extra_megabytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(None)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def compare(title, contenders):
    print_header(title, "", "µs", "time over float8's", "peak extra MB")
    times = {name: graph_time(function, least_calls=4) for name, function in contenders.items()}
    for name, function in contenders.items():
        print_row(name, times[name], times[name] / times["float8"], extra_megabytes(function))


def rounding():
    x = torch.randn(2**27, dtype=torch.bfloat16, device="cuda")
    contenders = {
        "float8": lambda _: float8.stochastic_round(x, seed=1),
        "torch's cast, to nearest": lambda _: x.to(E4M3),
        "comfy-kitchen, with its noise tensor": lambda _: comfy_round(x),
    }
    compare("2^27 bf16 values to e4m3", contenders)


def merging(granularity, size=8192, rank=16):
    dense = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
    up = torch.randn(size, rank, dtype=torch.bfloat16, device="cuda")
    down = torch.randn(rank, size, dtype=torch.bfloat16, device="cuda")
    strength = 0.01 / rank**0.5  # 1% of the weight's norm
    w = float8.quantize(dense, float8.Recipe(granularity))

    def unfused(_):
        # It gets float8's fast dequantize, and is spared finding new scales and dividing by them.
        return comfy_round(w.dequantize().addmm_(up, down, alpha=strength))

    contenders = {
        "float8": lambda _: float8.merge_lora(w, [(up, down, strength)], seed=1),
        "dequantize + addmm + comfy-kitchen": unfused,
    }
    compare(f"Rank {rank} into {size} x {size}, {granularity} scales", contenders)


if __name__ == "__main__":
    print_machine()
    rounding()
    for granularity in ("row", "tensor", "block"):
        merging(granularity)
