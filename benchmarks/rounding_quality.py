"""How much of a LoRA each rounding keeps, and the noise that it adds. It needs no GPU, and draws docs/rounding.png.

Run: python benchmarks/rounding_quality.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from timing import print_header, print_row

import float8

SIZE, RANK = 2048, 16
UPDATE_SIZES = (0.1, 0.3, 1, 3, 10, 30)  # in percent of the weight's norm


def kept_and_noise(change, update, weight):
    """In percent: the change's projection on the update, and the rest of it against the weight."""
    kept = (change * update).sum() / update.square().sum()
    return 100 * kept.item(), 100 * ((change - kept * update).norm() / weight.norm()).item()


def measure(percent):
    torch.manual_seed(0)
    w, up, down = float8.quantize(torch.randn(SIZE, SIZE)), torch.randn(SIZE, RANK), torch.randn(RANK, SIZE)
    base = w.dequantize()
    strength = percent / 100 * (base.norm() / (up @ down).norm()).item()
    update = strength * up @ down
    merged = {
        "nearest, old scales": (((base + update) / w.scale).clamp(-448, 448).to(w.qdata.dtype).float() * w.scale),
        "nearest, new scales": float8.quantize(base + update).dequantize(),
        "stochastic (merge_lora)": float8.merge_lora(w, [(up, down, strength)], seed=0).dequantize(),
    }
    return {name: kept_and_noise(values - base, update, base) for name, values in merged.items()}


if __name__ == "__main__":
    results = [measure(percent) for percent in UPDATE_SIZES]
    print_header("Kept / noise, in percent", "update", *results[0])
    for percent, row in zip(UPDATE_SIZES, results, strict=True):
        print_row(f"{percent}%", *(f"{kept:.0f} / {noise:.1f}" for kept, noise in row.values()))

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for column, label in enumerate(("Update kept (%)", "Noise (% of the weight's norm)")):
        for name in results[0]:
            axes[column].semilogx(UPDATE_SIZES, [row[name][column] for row in results], "o-", label=name)
        axes[column].set(xlabel="Update (% of the weight's norm)", ylabel=label)
        axes[column].set_xticks(UPDATE_SIZES, map(str, UPDATE_SIZES))
        axes[column].grid(alpha=0.3)
    axes[0].legend()
    figure.savefig(Path(__file__).parents[1] / "docs/rounding.png", dpi=100)
