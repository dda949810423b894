"""The time and memory of fitting Llama-3-8B on a GPU, scaled up from a few random layers of its full width.

Run: python benchmarks/fitting.py [--layers 2] [--windows 128]
"""

import argparse
import time

import torch
from timing import print_machine
from transformers import AutoModelForCausalLM, LlamaConfig

import float8

ALL_LAYERS, WINDOW = 32, 2048
SHAPES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def build(layers):
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers, **SHAPES), dtype=torch.bfloat16)


def windows(count):
    return list(torch.randint(SHAPES["vocab_size"], (count, 1, WINDOW), device="cuda"))


def warm_up(batch):
    """Compiles the kernels of a quantized layer and starts the solver. A whole model does that once, not per layer."""
    model = build(1)
    float8.quantize_(model)
    with torch.no_grad():
        model(batch)
    torch.linalg.cholesky_ex(torch.eye(1024, device="cuda"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--windows", type=int, default=128)
    arguments = parser.parse_args()
    print_machine()
    batches = windows(arguments.windows)
    warm_up(batches[0])
    model = build(arguments.layers)
    layer_bytes = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    report = float8.quantize_(model, batches=batches)
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / arguments.layers

    peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    others = (ALL_LAYERS - arguments.layers) * layer_bytes
    fitted = sum(weight.fitted for weight in report.weights)
    print(f"{fitted} weights of {arguments.layers} layers, fitted to {len(batches)} windows of {WINDOW} tokens")
    print(f"{seconds:.1f} s a layer, so {seconds * ALL_LAYERS / 60:.1f} minutes for {ALL_LAYERS}")
    print(f"Peak memory: {peak / 2**30:.1f} GiB ({reserved / 2**30:.1f} reserved)")
    print(f"With the other layers' bf16 weights: {(peak + others) / 2**30:.1f} GiB")
