"""Fine-tunes a pretrained model in fp8 and with float32 weights, in full and with a LoRA, and plots the held-out loss.

Run: python benchmarks/fine_tuning.py results.json --plot curves.png
Runs that results.json already holds are not repeated. The text is Python's own documentation and standard library.
"""

import argparse
import json
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import float8

METHODS = ("full", "lora")
RUNS = [f"{method}-{weights}" for method in METHODS for weights in ("float32", "fp8")]
SETTINGS = ("model", "steps", "batch", "length", "held_out_tokens", "lr", "activations", "freeze_embeddings")
MEASUREMENTS = 10


def documents():
    library = Path(sysconfig.get_path("stdlib"))
    others = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    paths = sorted(path for path in library.rglob("*.py") if others.isdisjoint(path.relative_to(library).parts))
    return [*sorted(set(topics.values())), *(path.read_text("utf-8", errors="ignore") for path in paths)]


def batches(texts, tokenizer, count, options):
    """Returns [count, batch, length] tokens from shuffled passages, which repeat only if the text runs out."""
    size = 8 * options.length
    passages = [text[start : start + size] for text in texts for start in range(0, len(text), size)]
    random.Random(0).shuffle(passages)
    rows = []
    for passage in passages:
        tokens = tokenizer(passage, add_special_tokens=False).input_ids
        rows += torch.tensor(tokens).split(options.length)[: len(tokens) // options.length]
        if len(rows) >= 2 * count * options.batch:
            break
    random.Random(0).shuffle(rows)
    chosen = [rows[index % len(rows)] for index in range(count * options.batch)]
    return torch.stack(chosen).view(count, options.batch, options.length).to(options.device)


def prepare(run, options):
    method, weights = run.split("-")
    dtype = torch.bfloat16 if weights == "fp8" and options.device != "cpu" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    if weights == "fp8":
        float8.quantize_(model, float8.Recipe(activations=options.activations))
    torch.manual_seed(0)
    if method == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    else:
        model.requires_grad_(True)
    if options.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
    if weights == "fp8":
        float8.set_gradients(model, "fp8")
    adamw = float8.AdamW if weights == "fp8" else torch.optim.AdamW
    return model, adamw([each for each in model.parameters() if each.requires_grad], lr=options.lr)


def loss_of(model, tokens):
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=not tokens.is_cpu):
        return model(tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model, held_out):
    model.eval()
    loss = torch.stack([loss_of(model, tokens) for tokens in held_out]).mean().item()
    model.train()
    return loss


def fine_tune(run, training, held_out, options):
    """Returns pairs of a step and the held-out loss after it."""
    model, optimizer = prepare(run, options)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)
    curve = [(0, held_out_loss(model, held_out))]
    for step, tokens in enumerate(training, 1):
        loss_of(model, tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % max(1, options.steps // MEASUREMENTS) == 0 or step == options.steps:
            curve.append((step, held_out_loss(model, held_out)))
            print(f"{run}: step {step}, from {curve[0][1]:.4f} to {curve[-1][1]:.4f}", flush=True)
    return curve


def report(curves):
    print("| Trained | Float32 weights | fp8 | Final loss, over float32's | Fall, over float32's |")
    print("|---|---|---|---|---|")
    for method in METHODS:
        pair = [curves.get(f"{method}-{weights}") for weights in ("float32", "fp8")]
        if all(pair):
            (dense_start, dense_end), (start, end) = ((curve[0][1], curve[-1][1]) for curve in pair)
            losses = f"{dense_start:.4f} to {dense_end:.4f} | {start:.4f} to {end:.4f}"
            print(f"| {method} | {losses} | {end / dense_end:.4f} | {(start - end) / (dense_start - dense_end):.3f} |")


def plot(curves, title, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained", sharey=True)
    for axes, method, heading in zip(panels, METHODS, ("In full", "With a LoRA"), strict=True):
        for run, curve in sorted(curves.items()):
            if run.startswith(method):
                axes.plot(*zip(*curve, strict=True), "o-", markersize=3, label=run.partition("-")[2])
        axes.set(title=heading, xlabel="Step")
        axes.grid(alpha=0.3)
        axes.legend()
    panels[0].set_ylabel("Held-out loss")
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--held-out-tokens", type=int, default=2**15)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--activations", default="dynamic", help="the recipe's; 'dynamic' rounds them on any device")
    parser.add_argument("--freeze-embeddings", action="store_true", help="and the head, which is most of a tiny model")
    return parser.parse_args()


def stored_curves(options):
    if not options.results.exists():
        return {}
    stored = json.loads(options.results.read_text("utf-8"))
    if stored["settings"] != settings_of(options):
        raise SystemExit(f"{options.results} holds runs with other settings: {stored['settings']}")
    return stored["curves"]


def settings_of(options):
    return {name: getattr(options, name) for name in SETTINGS}


def main():
    options = parse_options()
    if missing := [run for run in options.runs if run not in stored_curves(options)]:
        tokenizer, texts = AutoTokenizer.from_pretrained(options.model), documents()
        held_out = batches(texts[::10], tokenizer, options.held_out_tokens // (options.batch * options.length), options)
        training = batches([text for index, text in enumerate(texts) if index % 10], tokenizer, options.steps, options)
        for run in missing:
            curve = fine_tune(run, training, held_out, options)
            results = {"settings": settings_of(options), "curves": stored_curves(options) | {run: curve}}
            options.results.write_text(json.dumps(results), "utf-8")
    report(stored_curves(options))
    if options.plot:
        plot(stored_curves(options), f"{options.model}, at a rate of {options.lr:g}", options.plot)


if __name__ == "__main__":
    main()
