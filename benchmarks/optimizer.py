"""Times a step of float8.AdamW beside torch's fused AdamW in bf16, on the weights of one of Llama-3-8B's layers.

Run: python benchmarks/optimizer.py
"""

import torch
from timing import graph_time, print_header, print_machine, print_row, wall_time

import float8

SHAPES = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]


def measure(name, adamw, convert):
    parameters = [torch.nn.Parameter(convert(torch.randn(shape, device="cuda").bfloat16() / 64)) for shape in SHAPES]
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape, device="cuda", dtype=torch.bfloat16)
    optimizer = adamw(parameters, lr=2e-5, fused=True, capturable=True)
    optimizer.step()
    state_bytes = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
    times = wall_time(optimizer.step), graph_time(lambda _: optimizer.step())
    print_row(name, *(each / 1000 for each in times), state_bytes / sum(each.numel() for each in parameters))


if __name__ == "__main__":
    print_machine()
    print_header("One step", "Optimizer and weights", "Eager, ms", "In a CUDA graph, ms", "Bytes of state a value")
    measure("torch's, bf16", torch.optim.AdamW, lambda w: w)
    measure("float8's, bf16", float8.AdamW, lambda w: w)
    for granularity in ("row", "block", "tensor"):
        recipe = float8.Recipe(granularity)
        measure(f"float8's, fp8 by {granularity}", float8.AdamW, lambda w, recipe=recipe: float8.quantize(w, recipe))
