"""What it costs the host to enter a compiled model, whose graph then does nothing. It needs no GPU.

Run: python benchmarks/entering.py
"""

import functools
import timeit

import torch
from functorch.compile import make_boxed_func
from timing import print_header, print_row
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import float8

LAYERS, WIDTH, CALLS, ROUNDS = 250, 64, 20, 500
RESULT = torch.zeros(1, WIDTH)
BACKENDS = {
    "Dynamo": lambda graph, inputs: lambda *arguments: [RESULT],
    "Dynamo and AOTAutograd": aot_autograd(fw_compiler=lambda graph, inputs: make_boxed_func(lambda *_: [RESULT])),
}


def compiled_call(backend, quantized):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    if quantized:
        float8.quantize_(model)
    # Each has a function of its own, or the second would have to fail the first one's guards.
    function = (lambda x: model(x)) if quantized else (lambda x: model(x))  # noqa: RUF034
    return functools.partial(torch.compile(function, backend=backend, fullgraph=True), torch.randn(1, WIDTH))


if __name__ == "__main__":
    print_header(f"Entering {LAYERS} layers on torch {torch.__version__}, in µs", "", "dense", "float8", "ratio")
    with torch.no_grad():
        for name, backend in BACKENDS.items():
            torch.compiler.reset()
            calls = [compiled_call(backend, quantized) for quantized in (False, True)]
            rounds = [[timeit.timeit(call, number=CALLS) / CALLS * 1e6 for call in calls] for _ in range(ROUNDS)]
            dense, fp8 = map(min, zip(*rounds, strict=True))
            print_row(name, dense, fp8, fp8 / dense)
