"""A whole training step on Llama-3-8B's layers, through transformers, beside bf16 and torchao on a GPU.

Run: python benchmarks/training.py [--trains lora all] [--modes compiled eager] [--layers N] [--tokens N]

A step is the model's loss, its backward pass and a fused AdamW. Weights are random, and the head has 8,000 tokens and
stays in bf16. "Compiled" is each layer's `compile()`. torchao takes part where it is installed.

Each contender has a process, and they are timed in turns.
"""

import argparse
import functools
import statistics

import peft
import torch
import transformers
from models import PEERS, SIZES_8B
from timing import print_header, print_machine, print_row, processes, wall_time

import float8

SIZES = SIZES_8B | {"intermediate_size": 14336, "vocab_size": 8000}
BATCH, RANK, ROUNDS, STEPS_IN_A_TURN = 2, 16, 7, 3
TITLES = {"lora": f"A rank-{RANK} LoRA on every projection", "all": "Every weight"}


def with_fp8_gradients(model):
    float8.quantize_(model)
    float8.set_gradients(model, "fp8")


def with_torchao(model, recipe):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda module, name: name != "lm_head")


CONTENDERS = {
    "bf16": lambda model: None,
    "float8": float8.quantize_,
    "float8, set_gradients": with_fp8_gradients,
    "torchao, one scale for each tensor": functools.partial(with_torchao, recipe="tensorwise"),
    "torchao, row scales": functools.partial(with_torchao, recipe="rowwise"),
}
STEPS = {}  # of the contender that this process runs


def training_step(contender, trains, mode, layers, tokens, device="cuda"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **SIZES)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    CONTENDERS[contender](model)
    decoder_layers = model.model.layers
    if trains == "lora":
        adapter = peft.LoraConfig(r=RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    else:
        model.requires_grad_(True)
    if mode == "compiled":
        for layer in decoder_layers:
            layer.compile()

    parameters = [each for each in model.parameters() if each.requires_grad]
    if any(isinstance(each, float8.Float8Tensor) for each in parameters):
        optimizer = float8.AdamW(parameters, lr=2e-5)
    else:
        optimizer = torch.optim.AdamW(parameters, lr=2e-5, fused=True)
    ids = torch.randint(config.vocab_size, (BATCH, tokens // BATCH), device=device)

    def step():
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def warm_up(contender, *setting):
    """Returns a step's peak memory in GB, and the third step's loss, which shows that the contender trains."""
    step = STEPS[contender] = training_step(contender, *setting)
    step(), step()
    torch.cuda.reset_peak_memory_stats()
    loss = step().item()
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated() / 1e9, loss


def milliseconds(contender):
    time = wall_time(STEPS[contender], calls=STEPS_IN_A_TURN, rounds=1) / 1000
    torch.cuda.empty_cache()  # for the next contender
    return time


def compare(trains, mode, layers, tokens):
    with processes(name for name in CONTENDERS if PEERS or not name.startswith("torchao")) as workers:
        # They warm up in turns, so that all fit on the GPU.
        warm = {
            name: worker.submit(warm_up, name, trains, mode, layers, tokens).result()
            for name, worker in workers.items()
        }
        rounds = [
            {name: worker.submit(milliseconds, name).result() for name, worker in workers.items()}
            for _ in range(ROUNDS)
        ]
    print_header(f"{TITLES[trains]}, {mode}", "", "ms", "Speed over bf16", "Peak GB", "Over bf16's", "Third loss")
    for name, (peak, loss) in warm.items():
        speed = statistics.median(times["bf16"] / times[name] for times in rounds)
        print_row(name, statistics.median(times[name] for times in rounds), speed, peak, peak / warm["bf16"][0], loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trains", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--modes", nargs="+", choices=["compiled", "eager"], default=["compiled", "eager"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=8192, help=f"in a step, as {BATCH} texts")
    arguments = parser.parse_args()
    print_machine()
    print(f"transformers {transformers.__version__}, {arguments.layers} layers, {arguments.tokens} tokens")
    for trains in arguments.trains:
        for mode in arguments.modes:
            compare(trains, mode, arguments.layers, arguments.tokens)
