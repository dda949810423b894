"""`float8.generate` beside transformers' own, in bf16 and with torchao, on a GPU. Weights are random.

Run: python benchmarks/generation.py {llama,qwen,qwen-moe,long,kernel} ... [--peers [NAME ...]] [--layers N]

Each batch size has a process for each kind of weights. They compile side by side, and are then timed in turns, so all
of them are on the GPU at once: a whole 8B model takes about 30 GB, and 10 more for each peer. For the time of a first
call, point FLOAT8_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR at empty folders.

torchao's weights take several minutes to compile. A bare `--peers` runs no peer.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import inspect
import statistics
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from models import PEERS, built
from timing import (
    copies_for,
    graph_time,
    print_header,
    print_machine,
    print_row,
    processes,
    wait_for_precompiling,
    wall_time,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

import float8
from float8.kernels.attention import DECODE_ATTENTION
from float8.kernels.attention.problems import DecodeAttention
from float8.reference import kv_store

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
COLUMNS = "Model", "Batch", "Samples", "Tokens", "Weights", "Call", "Cache", "First call, s", "ms", "Speed-up", "GB"


class Way(NamedTuple):
    weights: str
    generate: str
    cache: str = "default"


STATIC, DYNAMIC = Way("bf16", "model.generate", "static"), Way("bf16", "model.generate")
OURS = Way("bf16", "float8.generate"), Way("float8", "float8.generate")
STATIC_FP8 = Way("float8", "model.generate", "static")


class Case(NamedTuple):
    model: str
    batch: int = 1
    samples: bool = False
    layers: int | None = None
    prompt_tokens: int = 16
    new_tokens: int = 256
    ways: tuple = (STATIC, *OURS, STATIC_FP8)

    def cells(self):
        return self.model, self.batch, self.samples, f"{self.prompt_tokens} + {self.new_tokens}"

    def beside(self, peers):
        """Leaves a mixture alone, since the peers would quantize none of its stacked experts."""
        added = [Way(peer, "model.generate", "static") for peer in peers if self.model != "qwen-moe"]
        return self._replace(ways=(*self.ways, *added))


LONG_WAYS = STATIC, DYNAMIC, *OURS, Way("float8", "float8.generate", "KVCache")
CASES = {
    "llama": [Case("llama"), Case("llama", batch=16), Case("llama", samples=True)],
    "qwen": [Case("qwen"), Case("qwen", batch=16)],
    "qwen-moe": [Case("qwen-moe", layers=16)],
    # A token's time is the difference between these two.
    "long": [Case("llama", 8, False, 8, 8192, new_tokens, LONG_WAYS) for new_tokens in (129, 33)],
}


def build(case, way):
    """Runs in a worker, which keeps the model."""
    built(case.model, way.weights, case.layers)


def seconds(case, way):
    """Runs in a worker. Also returns the size of a KVCache."""
    model = built(case.model, way.weights, case.layers)
    prompt = torch.randint(3, 1000, (case.batch, case.prompt_tokens), device="cuda")
    options = {"max_new_tokens": case.new_tokens, "eos_token_id": None, "pad_token_id": 0, "do_sample": case.samples}
    options |= {"top_p": 0.9, "temperature": 0.7} if case.samples else {}
    if way.cache == "static":
        options["cache_implementation"] = "static"
    elif way.cache == "KVCache":
        options[CACHE] = float8.KVCache(model.config)
    generate = functools.partial(float8.generate, model) if way.generate == "float8.generate" else model.generate
    time = wall_time(lambda: generate(prompt, **options), rounds=1, warm_up=False) / 1e6
    wait_for_precompiling()
    if way.generate == "float8.generate" and float8.generate.explain(model) != "a CUDA graph of compiled layers":
        print(case.model, way, float8.generate.explain(model), flush=True)
    return time, getattr(options.get(CACHE), "nbytes", 0)


def compare(cases):
    calls = [(case, way) for case in cases for way in case.ways]
    with processes({way.weights for _, way in calls}) as workers:

        def submit(job, case, way):
            return workers[way.weights].submit(job, case, way)

        for call in calls:  # In turns, since each model is dense at first.
            concurrent.futures.wait([submit(build, *call)])
        firsts = {call: submit(seconds, *call) for call in calls}
        concurrent.futures.wait(firsts.values())
        print_header("Whole calls", *COLUMNS)
        times = {}
        for case, way in calls:
            if error := firsts[case, way].exception():  # A peer that fails must not cost the others their figures.
                print_row(*case.cells(), *way, repr(error))
                continue
            first, size = firsts[case, way].result()
            time = times[case, way] = statistics.median(submit(seconds, case, way).result()[0] for _ in range(3))
            print_row(*case.cells(), *way, first, 1000 * time, times[case, STATIC] / time, size / 1e9)


def torch_attention_time(query, keys, values):
    """Takes torch's fastest backend. Grouped queries are passed both as heads and as rows."""
    as_rows = query.view(len(query), keys.shape[1], -1, query.shape[-1])
    copies = [(keys.clone(), values.clone()) for _ in range(copies_for(2 * keys.nbytes))]
    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        for each in (query[:, :, None], as_rows):
            attend = functools.partial(F.scaled_dot_product_attention, each, enable_gqa=True)
            with sdpa_kernel(backend), contextlib.suppress(RuntimeError):  # A backend may refuse the shape.
                times.append(graph_time(lambda pair, attend=attend: attend(*pair), copies, least_calls=10))
    return min(times)


def own_attention_time(query, keys, values, is_rounded):
    batch, _, length, size = keys.shape
    stores = [kv_store.empty_store(keys, values, length, is_rounded) for _ in range(copies_for(keys.nbytes))]
    for store in stores:
        kv_store.write(store, keys, values, 0)
    position, mask = torch.tensor(length - 1, device="cuda"), keys.new_ones(batch, length, dtype=torch.bool)
    calls = [DecodeAttention(query, store, position, mask, scale=size**-0.5) for store in stores]
    return graph_time(DECODE_ATTENTION, calls, least_calls=10)


def kernel():
    columns = "torch, bf16, µs", "float8, bf16, µs", "float8, fp8, µs", "Speed-up, bf16", "Speed-up, fp8"
    print_header("Attention alone: 32 query heads of 128 over 8", "Batch", "Tokens", *columns)
    for batch, length in ((1, 1024), (1, 32768), (8, 8192), (64, 1024)):
        query = torch.randn(batch, 32, 128, dtype=torch.bfloat16, device="cuda")
        keys, values = torch.randn(2, batch, 8, length, 128, dtype=torch.bfloat16, device="cuda")
        theirs = torch_attention_time(query, keys, values)
        ours = [own_attention_time(query, keys, values, is_rounded) for is_rounded in (False, True)]
        print_row(batch, length, theirs, *ours, *(theirs / time for time in ours))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*CASES, "kernel"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: those that are installed")
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    print_machine()
    for part in arguments.parts:
        if part == "kernel":
            kernel()
        else:
            cases = [case._replace(layers=arguments.layers or case.layers) for case in CASES[part]]
            for batch in sorted({case.batch for case in cases}):
                compare([case.beside(arguments.peers) for case in cases if case.batch == batch])
