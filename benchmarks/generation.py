"""`float8.generate` beside transformers' own, on a GPU. Weights are random.

Run: python benchmarks/generation.py {llama,qwen,qwen-moe,long,kernel} ...

Each model has a process for each of its weights and batch sizes. They compile side by side, and are then timed in
turns, so all of them are on the GPU at once: that takes 65 GB for a whole 8B model. For the time of a first call on
empty caches, point FLOAT8_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR at empty folders.
"""

import collections
import concurrent.futures
import contextlib
import functools
import inspect
import multiprocessing
import statistics
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from models import built
from timing import copies_for, graph_time, print_header, print_machine, print_row, wait_for_precompiling, wall_time
from torch.nn.attention import SDPBackend, sdpa_kernel

import float8
from float8.kernels.attention import DECODE_ATTENTION
from float8.kernels.attention.problems import DecodeAttention
from float8.reference import kv_store

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


class Way(NamedTuple):
    weights: str
    generate: str
    cache: str = "default"


STATIC, DYNAMIC = Way("bf16", "model.generate", "static"), Way("bf16", "model.generate")
OURS = Way("bf16", "float8.generate"), Way("float8", "float8.generate")


class Case(NamedTuple):
    model: str
    batch: int = 1
    samples: bool = False
    layers: int | None = None
    prompt_tokens: int = 16
    new_tokens: int = 256
    ways: tuple = (STATIC, *OURS)


LONG_WAYS = STATIC, DYNAMIC, *OURS, Way("float8", "float8.generate", "KVCache")
CASES = {
    **{name: [Case(name), Case(name, batch=16), Case(name, samples=True)] for name in ("llama", "qwen")},
    "qwen-moe": [Case("qwen-moe", layers=16)],
    # A token's time is the difference between these two.
    "long": [Case("llama", 8, False, 8, 8192, new_tokens, LONG_WAYS) for new_tokens in (129, 33)],
}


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
    spawning = multiprocessing.get_context("spawn")
    workers = collections.defaultdict(lambda: concurrent.futures.ProcessPoolExecutor(1, spawning))

    def submit(case, way):
        return workers[case.model, case.layers, case.batch, way.weights].submit(seconds, case, way)

    firsts = {(case, way): submit(case, way) for case in cases for way in case.ways}
    concurrent.futures.wait(firsts.values())
    columns = "Model", "Batch", "Samples", "Tokens", "Weights", "Call", "Cache", "First call, s", "ms", "Speed-up", "GB"
    print_header("Whole calls", *columns)
    for case in cases:
        times = {way: [submit(case, way).result()[0] for _ in range(3)] for way in case.ways}
        for way, own in times.items():
            (first, size), time = firsts[case, way].result(), statistics.median(own)
            figures = first, 1000 * time, statistics.median(times[STATIC]) / time, size / 1e9
            print_row(case.model, case.batch, case.samples, f"{case.prompt_tokens} + {case.new_tokens}", *way, *figures)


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
    if not sys.argv[1:] or not set(sys.argv[1:]) <= {*CASES, "kernel"}:
        sys.exit(__doc__)
    print_machine()
    if "kernel" in sys.argv:
        kernel()
    if cases := [case for name in sys.argv[1:] for case in CASES.get(name, ())]:
        compare(cases)
