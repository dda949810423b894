"""Real weights on a GPU against their unquantized outputs. Run: python benchmarks/real_weights.py [name or folder]"""

import copy
import sys

import torch
import torch.nn.functional as F
from timing import print_header, print_machine, print_row
from transformers import AutoModel, AutoTokenizer

import float8
from float8 import Recipe

SENTENCES = [
    "The kettle boiled over while nobody was watching.",
    "Eight bits are enough for most weights.",
    "A heron stood in the shallows, waiting for a fish to make a mistake.",
    "The last train leaves at a quarter past midnight.",
    "She repaired the roof before the autumn storms arrived.",
    "Interest rates rose for the third time this year.",
    "Knead the dough until it stops sticking to your hands.",
    "The defence called no witnesses.",
] * 8


def embed(model, inputs):
    hidden = model(**inputs).last_hidden_state.float()
    return (hidden * inputs["attention_mask"][..., None]).sum(1)


if __name__ == "__main__":
    source = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
    original, tokenizer = (
        AutoModel.from_pretrained(source, dtype=torch.float32).cuda(),
        AutoTokenizer.from_pretrained(source),
    )
    print_machine()
    print_header("Sentence embeddings against float32", "weights", "tokens", "kernel", "lowest cosine")
    for name, recipe in {"bf16": None, "row": Recipe(), "block": Recipe("block")}.items():
        model = copy.deepcopy(original).bfloat16()
        if recipe:
            float8.quantize_(model, recipe)
        for sentences in (SENTENCES[:1], SENTENCES):
            inputs = tokenizer(sentences, padding=True, return_tensors="pt").to("cuda")
            with torch.no_grad():
                cosine = F.cosine_similarity(embed(model, inputs), embed(original, inputs)).min()
            w, tokens = model.encoder.layer[0].intermediate.dense.weight, inputs["input_ids"].numel()
            kernel = float8.explain(w.new_empty(tokens, w.shape[1]), w).kernel if recipe else ""
            print_row(name, tokens, kernel, f"{cosine:.5f}")
