"""Quantize a checkpoint's weights to fp8, one tensor at a time.

With a config.json and transformers or diffusers installed, it chooses the weights that quantize_ would. Otherwise it
goes by names and shapes, and says so. With --calibration it loads a language model whole, and fits it to a text.
Of a diffusers pipeline it takes the denoiser and the large text encoders, and copies the rest.
"""

import argparse
import dataclasses
import math
from pathlib import Path

from float8.checkpoint import Checkpoint
from float8.checkpoint.pipelines import Pipeline
from float8.checkpoint.requantizing import differences, quantized
from float8.checkpoint.weight_selection import choose
from float8.checkpoint.writing import WRITERS, entries_to_store, has_to_be_dense, writer_for
from float8.cli import language_model, output, text_files
from float8.cli.fitting import fit_and_save
from float8.model.conversion import storage_bytes
from float8.model.overrides import covers
from float8.model.pipelines import is_worth_quantizing
from float8.model.report import format_bytes
from float8.recipe import ACTIVATION_MODES, FORMATS, Recipe

_DTYPES = {format.name: dtype for dtype, format in FORMATS.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_arguments(parser)
    parser.add_argument(
        "--granularity",
        type=granularity,
        help="row, tensor, block or ROWSxCOLUMNS; default: row, but block for fp8 and tensor for comfy",
    )
    parser.add_argument(
        "--activations", choices=ACTIVATION_MODES, default="auto", help="default: auto; static needs --calibration"
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="e4m3fn", help="default: e4m3fn")
    for flag, effect in (("--exclude", "leave dense"), ("--include", "also quantize")):
        summary = f"{effect} the keys or modules that match; may be repeated"
        parser.add_argument(flag, action="append", default=[], metavar="GLOB", help=summary)
    fitting = parser.add_argument_group("fitting a language model to a text")
    fitting.add_argument("--calibration", metavar="TEXT_FILE", help="UTF-8 text like that which the model will meet")
    language_model.add_arguments(fitting, windows=128)


def granularity(text: str) -> str | tuple[int, int]:
    rows, cross, columns = text.partition("x")
    return Recipe((int(rows), int(columns)) if cross else text).granularity


def run(arguments: argparse.Namespace) -> None:
    if arguments.activations == "static" and arguments.calibration is None:
        raise ValueError("--activations static needs --calibration TEXT_FILE, from which it takes the scales")
    text = None if arguments.calibration is None else text_files.read_text(arguments.calibration)
    source = output.open_source(arguments)
    checkpoints = _worth_quantizing(source, arguments) if isinstance(source, Pipeline) else {"": source}
    keys = [f"{name}.{key}" if name else key for name, each in checkpoints.items() for key in each.entries]
    for flag, globs in (("--include", arguments.include), ("--exclude", arguments.exclude)):
        if unmatched := [glob for glob in globs if not any(covers(glob, key) for key in keys)]:
            raise ValueError(f"{flag} {unmatched[0]} matches no key of {arguments.source}; * stands for any text")
    if not isinstance(source, Pipeline):
        output.protect_source(source, arguments)
        _quantize(source, "", arguments.out, text, arguments)
        return
    wanted = {key.partition(".")[0] for key in keys if not any(covers(glob, key) for glob in arguments.exclude)}
    written = [name for name in checkpoints if name in wanted]
    for name in written:
        output.protect_source(checkpoints[name], output.for_component(arguments, name))
    with output.pipeline_output(source, written, arguments) as staged:
        for name in written:
            _quantize(checkpoints[name], f"{name}.", staged / name, None, output.for_component(arguments, name))


def _worth_quantizing(pipeline: Pipeline, arguments: argparse.Namespace) -> dict[str, Checkpoint]:
    if arguments.calibration is not None:
        raise ValueError(f"--calibration is for language models, and {arguments.source} is a pipeline")
    chosen = {}
    for name in pipeline.models:
        entries = (checkpoint := pipeline.open(name)).entries.values()
        is_dense = not any(entry.recipe for entry in entries)
        if is_dense and is_worth_quantizing(name, sum(math.prod(entry.shape) for entry in entries)):
            chosen[name] = checkpoint
    if not chosen:
        raise ValueError(f"{arguments.source} has no dense transformer, UNet or large text encoder to quantize")
    return chosen


def _quantize(
    checkpoint: Checkpoint, prefix: str, path: str | Path, text: str | None, arguments: argparse.Namespace
) -> None:
    """Globs see `prefix` before each key."""
    entries, ties = checkpoint.entries, checkpoint.ties
    recipe = Recipe(
        arguments.granularity or WRITERS[arguments.format].default_granularity,
        arguments.activations,
        _DTYPES[arguments.dtype],
    )
    before = sum(storage_bytes(entry.meta()) for name, entry in entries.items() if name not in ties)
    chosen, method = _choose(checkpoint, prefix, recipe, arguments)

    new = {name: quantized(name, entries[name], recipe, transposed) for name, transposed in chosen.items()}
    options = output.save_options(arguments)
    writer = writer_for(dataclasses.replace(checkpoint, entries=entries | new), options)
    found = {key: writer.obstacle(key, entry) for key, entry in writer.checkpoint.entries.items() if entry.recipe}
    obstacles = {
        name: why for key, why in found.items() if why and (name := writer.checkpoint.origins.get(key, key)) in new
    }
    if obstacles and not arguments.requantize:
        name, why = next(iter(obstacles.items()))
        raise ValueError(f"{name}: the {arguments.format} format cannot hold {why}; --exclude it, or use native")
    new = {
        name: entry
        for name, entry in new.items()
        if name not in obstacles and not has_to_be_dense(name, writer, options)
    }
    if not new:
        is_fp8 = any(entry.recipe for entry in entries.values())
        advice = "; it is fp8 already, so use `float8 convert`" if is_fp8 else ""
        raise ValueError(f"{arguments.source} has no weights to quantize{advice}")
    entries.update(new)
    if (nearest := type(writer)(checkpoint).nearest(recipe)) != recipe:
        raise ValueError(f"the {arguments.format} format cannot hold {'; '.join(differences(recipe, nearest))}")
    print(f"Weights are chosen {method}.", flush=True)
    if text is None:
        count, after = len(new.keys() - ties.keys()), output.write(checkpoint, path, arguments)
    else:
        entries_to_store(writer_for(checkpoint, options), options)  # a refusal should not wait for the fitting
        report = fit_and_save(checkpoint, new, recipe, text, arguments)
        count = sum(not weight.skipped for weight in report.weights)
        before, after = report.bytes_before, report.bytes_after
    print(f"{count} weights quantized: {format_bytes(before)} -> {format_bytes(after)} in {arguments.out}")


def _choose(
    checkpoint: Checkpoint, prefix: str, recipe: Recipe, arguments: argparse.Namespace
) -> tuple[dict[str, bool], str]:
    def keys_of(glob: str) -> set[str]:
        return {key for key in checkpoint.entries if covers(glob, prefix + key)}

    included = {glob: keys_of(glob) for glob in arguments.include}
    chosen, method = choose(checkpoint, recipe, set().union(*included.values()))
    for glob, keys in included.items():
        if keys and keys.isdisjoint(chosen):
            raise ValueError(f"--include {glob} matches no dense weight that can be quantized")
    excluded = {checkpoint.ties.get(key, key) for glob in arguments.exclude for key in keys_of(glob)}
    return {key: turned for key, turned in chosen.items() if checkpoint.ties.get(key, key) not in excluded}, method
