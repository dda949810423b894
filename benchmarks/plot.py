"""Draws docs/speedup.png from the tables of docs/performance.md. Run: python benchmarks/plot.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    sections = re.findall(
        r"^### ([^\n]*), against bf16\n(.*?)(?=^#)", (DOCS / "performance.md").read_text("utf-8"), re.M | re.S
    )
    for title, text in sections:
        rows = [line.split("|") for line in text.splitlines() if re.match(r"\| \d", line)]
        axes.plot([int(row[1]) for row in rows], [float(row[6]) for row in rows], "o-", label=title)
    axes.axhline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="Rows (M)", ylabel="Speed-up over bf16", ylim=(0, 2.4))
    ticks = (1, 8, 32, 128, 512, 2048, 8192)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(DOCS / "speedup.png", dpi=100)
