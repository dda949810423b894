"""Chooses the format that a subcommand writes, and checks that it can hold the weights."""

import argparse
import dataclasses
import re
from pathlib import Path

from float8.checkpoint import Checkpoint, Entry
from float8.checkpoint.requantizing import differences
from float8.checkpoint.writing import FILE_SUFFIXES, WRITERS, SaveOptions, entries_to_store, has_to_be_dense, writer_for
from float8.recipe import Recipe

_OPEN_FORMAT = "compressed-tensors"


def format_for(reader: str | None) -> str | None:
    """Returns the format that the reader is known to open, if one is named."""
    known = (name for name in (_OPEN_FORMAT, *WRITERS) if reader in WRITERS[name].readers)
    return "native" if reader == "float8" else next(known, None)


def default_format(checkpoint: Checkpoint, new: dict[str, Entry], recipe: Recipe, arguments: argparse.Namespace) -> str:
    """Chooses the format that other programs open, or says why not."""
    if "model_type" not in (checkpoint.config or {}):
        return "native"
    options = SaveOptions(_OPEN_FORMAT, reader=arguments.reader)
    try:
        if Path(arguments.out).suffix in FILE_SUFFIXES:
            raise ValueError(f"{_OPEN_FORMAT} needs a folder")
        _, guard = storable(checkpoint, new, recipe, options)
    except ValueError as error:
        print(f"The format is native, which needs float8 to open, since {str(error).partition('. ')[0]}.")
        return "native"
    print(f"The format is {_OPEN_FORMAT}." + (f" Servers open it, but {guard.partition('. ')[2]}." if guard else ""))
    return _OPEN_FORMAT


def storable(
    checkpoint: Checkpoint, new: dict[str, Entry], recipe: Recipe, options: SaveOptions
) -> tuple[dict[str, Entry], str | None]:
    """Returns the new entries that can be written, and the guard against transformers. Errors advise flags."""
    writer = writer_for(dataclasses.replace(checkpoint, entries=checkpoint.entries | new), options)
    obstacles = {}
    for key, entry in writer.checkpoint.entries.items():
        if entry.recipe and (name := writer.checkpoint.origins.get(key, key)) in new:
            why = "a layer that vLLM needs dense" if has_to_be_dense(key, writer, options) else None
            if why := why or writer.obstacle(key, entry):
                obstacles[name] = why
    left = {name: entry for name, entry in new.items() if name not in obstacles}
    if obstacles and not (left and options.requantize):
        name, why = next(iter(obstacles.items()))
        advice = "Use --format native" + (", or --requantize to leave such weights dense" if left else "")
        raise ValueError(f"the {options.format} format cannot hold {name}, which is {why}. {advice}")
    if obstacles:
        writer = writer_for(dataclasses.replace(checkpoint, entries=checkpoint.entries | left), options)
    if (nearest := writer.nearest(recipe)) != recipe:
        problem, remedy = map(_with_flags, differences(recipe, nearest))
        raise ValueError(f"the {options.format} format cannot hold {problem}. {remedy.capitalize()} or --format native")
    origins, recipes = writer.checkpoint.origins, {key: e.recipe for key, e in writer.checkpoint.entries.items()}
    joined = [key for key, own in recipes.items() if own and origins.get(key) in left and writer.nearest(own) != own]
    if joined and not options.requantize:
        raise ValueError(
            f"the {options.format} format joins several layers into {joined[0]}, whose scales it cannot keep. "
            "Pass --requantize to round them a second time, or use --format native"
        )
    try:
        stored = entries_to_store(writer, options)
    except ValueError as error:
        raise ValueError(_with_flags(str(error))) from None
    return left, writer.guard(stored)


def _with_flags(message: str) -> str:
    """Spells a recipe's fields as the command line takes them."""
    message = re.sub(r"=\((\d+), (\d+)\)", r"=\1x\2", message)
    return re.sub(r"(granularity|activations|dtype)='?(?:float8_)?(\w+)'?", r"--\1 \2", message)
