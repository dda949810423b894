"""Times the CPU kernels beside bf16 and torchao, and prints Markdown tables. It needs the `bench` extra.

The contenders take turns, one call each per round, so that a busy machine slows them alike. Their order is shuffled,
since each inherits the caches that the one before it leaves.
"""

import argparse
import copy
import functools
import itertools
import math
import random
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import float8

SIZE = 4096
ROTATED_BYTES = 256 * 2**20
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 16
GRANULARITIES = {"Row": "row", "128 x 128": "block", "1 x 32": (1, 32)}
ROWS = 1, 4, 8, 9, 16, 17, 24, 32, 48, 64, 65, 128, 512


def race(contenders, seconds):
    """Each contender's time in each round, after a round that warms them up."""
    for contender in contenders.values():
        contender()
    times = {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    for rounds in itertools.count():
        if rounds >= 7 and time.perf_counter() > deadline:
            return times
        for name in random.sample(list(contenders), len(contenders)):
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)


def print_header(*titles):
    print("\n| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")


def print_row(label, times, baseline, show=lambda seconds: f"{seconds * 1e3:.2f}"):
    """The best and the median of each contender, and float8's speed as a multiple of the baseline's."""
    best, median = ({name: pick(each) for name, each in times.items()} for pick in (min, statistics.median))
    cells = [f"{show(best[name])} ({show(median[name])})" for name in times]
    ratio = f"{best[baseline] / best['float8']:.2f} ({median[baseline] / median['float8']:.2f})"
    print("| " + " | ".join([label, *cells, ratio]) + " |", flush=True)


def torchao_quantize(dense):
    layer = nn.Linear(SIZE, SIZE, bias=False, device="meta")
    layer.weight = nn.Parameter(dense, requires_grad=False)
    quantize_(layer, Float8WeightOnlyConfig())
    return layer.weight


def rotation(convert, element_bytes):
    """An endless cycle of so many weights that each has left the cache before its next turn."""
    count = math.ceil(ROTATED_BYTES / (SIZE * SIZE * element_bytes))
    dense = torch.randn(SIZE, SIZE, dtype=torch.bfloat16)
    return itertools.cycle([convert(dense) for _ in range(count)])


def on_next(weights, function):
    return lambda: function(next(weights))


def time_linear(seconds):
    weights = {
        "bf16": rotation(torch.clone, 2),
        "torchao": rotation(torchao_quantize, 1),
        "float8": rotation(float8.quantize, 1),
    }
    print_header(f"`F.linear`, {SIZE} x {SIZE}, ms", *weights, "Speed over bf16")
    for m in (1, 4, 16, 32, 64, 512):
        x = torch.randn(m, SIZE, dtype=torch.bfloat16)
        contenders = {name: on_next(each, functools.partial(F.linear, x)) for name, each in weights.items()}
        print_row(f"M = {m}, `{float8.explain(x, next(weights['float8'])).kernel}`", race(contenders, seconds), "bf16")


def time_rows(seconds, counts):
    """Each layout of scales, forward and for an input's gradient, at row counts on and off the kernels' tiles."""
    dense = rotation(torch.clone, 2)
    layouts = {}
    for name, granularity in GRANULARITIES.items():
        layouts[name] = rotation(functools.partial(float8.quantize, recipe=float8.Recipe(granularity)), 1)
    columns = [(name, F.linear) for name in layouts] + [(name, torch.mm) for name in ("Row", "128 x 128")]
    titles = [name if product is F.linear else f"`g @ w`, {name.lower()}" for name, product in columns]
    print_header("Rows", "Kernel", "bf16, ms", *titles)
    for m in counts:
        x = torch.randn(m, SIZE, dtype=torch.bfloat16)
        weights = {("bf16", F.linear): dense, ("bf16", torch.mm): dense} | {key: layouts[key[0]] for key in columns}
        times = race({key: on_next(each, functools.partial(key[1], x)) for key, each in weights.items()}, seconds)
        best, median = ({key: pick(each) for key, each in times.items()} for pick in (min, statistics.median))
        cells = [str(m), f"`{float8.explain(x, next(layouts['Row'])).kernel}`", f"{best['bf16', F.linear] * 1e3:.2f}"]
        cells += [
            f"{best['bf16', key[1]] / best[key]:.2f} ({median['bf16', key[1]] / median[key]:.2f})" for key in columns
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def time_casts(seconds):
    dense = rotation(torch.clone, 2)
    print_header(f"{SIZE} x {SIZE}, ms", "torchao", "float8", "Speed over torchao")
    converters = {"torchao": torchao_quantize, "float8": float8.quantize}
    print_row("`quantize`", race({name: on_next(dense, each) for name, each in converters.items()}, seconds), "torchao")
    readers = {name: on_next(rotation(each, 1), lambda w: w.dequantize()) for name, each in converters.items()}
    print_row("`dequantize`", race(readers, seconds), "torchao")

    print_header(f"{SIZE} x {SIZE}, ms", "torch's cast, to nearest", "float8", "Speed over the cast")
    casts = {"cast": lambda x: x.to(torch.float8_e4m3fn), "float8": float8.stochastic_round}
    print_row("`stochastic_round`", race({name: on_next(dense, each) for name, each in casts.items()}, seconds), "cast")


def time_generate(seconds):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    models = {"bf16": model, "torchao": copy.deepcopy(model), "float8": copy.deepcopy(model)}
    quantize_(models["torchao"].model, Float8WeightOnlyConfig())  # both leave the tied head in bf16
    float8.quantize_(models["float8"].model)
    prompt = AutoTokenizer.from_pretrained(MODEL)("The three largest cities of France are", return_tensors="pt")
    options = {**prompt, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    times = race({name: functools.partial(each.generate, **options) for name, each in models.items()}, seconds)
    print_header("Eager `generate`, tokens/s", *models, "Speed over bf16")
    print_row(MODEL.partition("/")[2], times, "bf16", lambda seconds: f"{NEW_TOKENS / seconds:.1f}")


def main():
    cases = {
        "linear": time_linear,
        "rows": lambda seconds: time_rows(seconds, arguments.rows),
        "casts": time_casts,
        "generate": time_generate,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, help="of x, for the table of that name")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=8, help="for each row, which also gets at least 7 rounds")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    random.seed(0)
    processor = f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"
    print(f"{processor}, threads: {arguments.threads}, torch {torch.__version__}. Best (median) of the rounds.")
    with torch.no_grad():
        for name in [arguments.only] if arguments.only else cases:
            cases[name](arguments.seconds)


if __name__ == "__main__":
    main()
