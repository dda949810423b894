"""Quantizes a small language model, saves it, loads it again and lets it talk. Run: make demo"""

import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import float8

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "tests/model/sample_text_gpl3.txt"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main(folder):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    report = float8.quantize_(model)
    print(f"Size: {report.bytes_before / 1e6:.0f} MB before, {report.bytes_after / 1e6:.0f} MB after")

    float8.save(model, folder)
    model = float8.from_pretrained(folder).to(DEVICE)
    print(f"Saved and loaded again: {model.model.layers[0].mlp.up_proj.weight}")

    chat = [{"role": "user", "content": "In one sentence, why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    tokens = float8.generate(model, **prompt.to(DEVICE), max_new_tokens=60, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"> {chat[0]['content']}\n{answer}")

    windows = tokenizer(TEXT.read_text("utf-8"), return_tensors="pt")["input_ids"][:, :2048].split(512, dim=1)
    original = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    print(f"\nAgainst the float32 original, over 2,048 tokens:\n{float8.compare(original, model, windows)}")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        main(folder)
