"""Quantize a checkpoint's weights to fp8, one tensor at a time.

With a config.json and transformers or diffusers installed, it chooses the weights that quantize_ would. Otherwise it
goes by names and shapes, and says so.
"""

import argparse
import dataclasses
import fnmatch

from float8.checkpoint.requantizing import differences, quantized
from float8.checkpoint.weight_selection import choose
from float8.checkpoint.writing import WRITERS, writer_for
from float8.cli import output
from float8.model.conversion import storage_bytes
from float8.model.report import format_bytes
from float8.recipe import FORMATS, Recipe

_DTYPES = {format.name: dtype for dtype, format in FORMATS.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_arguments(parser)
    parser.add_argument(
        "--granularity",
        type=granularity,
        help="row, tensor, block or ROWSxCOLUMNS; default: row, but block for fp8 and tensor for comfy",
    )
    parser.add_argument("--activations", choices=("auto", "dynamic", "none"), default="auto", help="default: auto")
    parser.add_argument("--dtype", choices=_DTYPES, default="e4m3fn", help="default: e4m3fn")
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="GLOB", help="leave matching keys dense; may be repeated"
    )


def granularity(text: str) -> str | tuple[int, int]:
    rows, cross, columns = text.partition("x")
    return Recipe((int(rows), int(columns)) if cross else text).granularity


def run(arguments: argparse.Namespace) -> None:
    checkpoint = output.open_source(arguments)
    entries, ties = checkpoint.entries, checkpoint.ties
    recipe = Recipe(
        arguments.granularity or WRITERS[arguments.format].default_granularity,
        arguments.activations,
        _DTYPES[arguments.dtype],
    )
    before = sum(storage_bytes(entry.meta()) for name, entry in entries.items() if name not in ties)
    chosen, method = choose(checkpoint, recipe)
    for pattern in arguments.exclude:
        if not (matches := {ties.get(name, name) for name in fnmatch.filter(entries, pattern)}):
            raise ValueError(f"--exclude {pattern} matches no key of {arguments.source}; * stands for any text")
        chosen = {name: turned for name, turned in chosen.items() if ties.get(name, name) not in matches}

    new = {name: quantized(name, entries[name], recipe, transposed) for name, transposed in chosen.items()}
    writer = writer_for(arguments.format, dataclasses.replace(checkpoint, entries=entries | new), arguments.requantize)
    found = {key: writer.obstacle(key, entry) for key, entry in writer.checkpoint.entries.items() if entry.recipe}
    obstacles = {
        name: why for key, why in found.items() if why and (name := writer.checkpoint.origins.get(key, key)) in new
    }
    if obstacles and not arguments.requantize:
        name, why = next(iter(obstacles.items()))
        raise ValueError(f"{name}: the {arguments.format} format cannot hold {why}; --exclude it, or use native")
    new = {name: entry for name, entry in new.items() if name not in obstacles}
    if not new:
        advice = "; it is fp8 already, so use `float8 convert`" * any(entry.recipe for entry in entries.values())
        raise ValueError(f"{arguments.source} has no weights to quantize{advice}")
    entries.update(new)
    if (nearest := type(writer)(checkpoint).nearest(recipe)) != recipe:
        raise ValueError(f"the {arguments.format} format cannot hold {'; '.join(differences(recipe, nearest))}")
    print(f"Weights are chosen {method}.", flush=True)
    after = output.write(checkpoint, arguments)
    count = len(new.keys() - ties.keys())
    print(f"{count} weights quantized: {format_bytes(before)} -> {format_bytes(after)} in {arguments.out}")
