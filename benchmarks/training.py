"""A training step of a PEFT LoRA on Llama-3-8B's layers, through transformers, beside bf16 on a GPU.

Run: python benchmarks/training.py [LAYERS]

The step is the model's loss on 4,096 tokens, its backward pass and AdamW, with PEFT's and transformers' defaults.
"""

import statistics
import sys

import peft
import torch
from models import built
from timing import print_header, print_machine, print_row, wall_time

TOKENS, RANK = 4096, 16


def training_step(contender, layers, target_modules):
    model = built.__wrapped__("llama", contender, layers)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=target_modules)).train()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    tokens = torch.randint(1000, (1, TOKENS), device="cuda")

    def step():
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(layers):
    print_header(f"A step with {layers} layers", "Adapted", "bf16, ms", "float8, ms", "Speed-up")
    for name, target_modules in ("q and v, PEFT's default", None), ("every projection", "all-linear"):
        steps = [training_step(contender, layers, target_modules) for contender in ("bf16", "float8")]
        rounds = [[wall_time(step, rounds=1, warm_up=False) / 1000 for step in steps] for _ in range(6)]
        bf16, ours = map(statistics.median, zip(*rounds[1:], strict=True))
        print_row(name, bf16, ours, bf16 / ours)


if __name__ == "__main__":
    print_machine()
    compare(int(sys.argv[1]) if sys.argv[1:] else 32)
