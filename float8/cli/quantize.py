"""Quantize a checkpoint's weights to fp8, one tensor at a time.

With a config.json and transformers or diffusers installed, it chooses the weights that quantize_ would. Otherwise it
goes by names and shapes, and says so. With --calibration it loads a language model whole, and fits it to a text.
Of a diffusers pipeline it takes the denoiser, the ControlNet and the large text encoders, and copies the rest.
"""

import argparse
import math
from pathlib import Path

from float8.checkpoint import Checkpoint
from float8.checkpoint.folder.pipelines import Pipeline
from float8.checkpoint.layouts import with_current_attention_names
from float8.checkpoint.requantizing import quantized
from float8.checkpoint.weight_selection import choose_weights, with_unstored_names
from float8.checkpoint.writing import WRITERS
from float8.cli import language_model, output, text_files
from float8.cli.fitting import fit_and_save
from float8.cli.formats import default_format, format_for, storable
from float8.model.conversion import storage_bytes
from float8.model.overrides import covers
from float8.model.pipelines import is_worth_quantizing
from float8.model.report import format_bytes
from float8.recipe import ACTIVATION_MODES, FORMATS, Recipe

_DTYPES = {format.name: dtype for dtype, format in FORMATS.items()}

Matches = dict[str, set[str]]  # the keys that each glob covers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_arguments(
        parser,
        choices=[name for name in WRITERS if name != "dense"],
        help="default: compressed-tensors for a transformers model that it can hold, and otherwise native",
    )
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
    arguments.format = arguments.format or format_for(arguments.reader)
    source = output.open_source(arguments)
    checkpoints = {name: with_current_attention_names(each) for name, each in output.checkpoints_in(source).items()}
    included, excluded = (_matches(flag, checkpoints, arguments) for flag in ("include", "exclude"))
    if not isinstance(source, Pipeline):
        output.protect_source(source, arguments)
        _quantize(checkpoints[""], included[""], excluded[""], arguments.out, text, arguments)
        return
    if text is not None:
        raise ValueError(f"--calibration is for language models, and {arguments.source} is a pipeline")
    written = [name for name, each in checkpoints.items() if _is_wanted(name, each, included[name], excluded[name])]
    if not written:
        raise ValueError(
            f"{arguments.source} has no dense transformer, UNet or large text encoder that is not excluded. "
            f"Its models are {', '.join(checkpoints)}; --include takes one by its name"
        )
    arguments.format = arguments.format or "native"  # diffusers opens no other
    for name in written:
        output.protect_source(checkpoints[name], output.for_component(arguments, name))
    with output.pipeline_output(source, written, arguments) as staged:
        for name in written:
            layers = {glob: keys for glob, keys in included[name].items() if glob != name}
            own_arguments = output.for_component(arguments, name)
            _quantize(checkpoints[name], layers, excluded[name], staged / name, None, own_arguments)


def _matches(flag: str, checkpoints: dict[str, Checkpoint], arguments: argparse.Namespace) -> dict[str, Matches]:
    """Finds the keys that a flag's globs cover in each component. Globs see the component's name before each key."""
    globs = getattr(arguments, flag)
    matches: dict[str, Matches] = {component: {} for component in checkpoints}
    for component, checkpoint in checkpoints.items() if globs else ():
        names = with_unstored_names(checkpoint)
        for glob in globs:
            if keys := {key for name, key in names.items() if covers(glob, f"{component}.{name}".lstrip("."))}:
                matches[component][glob] = keys
    if unmatched := [glob for glob in globs if not any(glob in each for each in matches.values())]:
        raise ValueError(f"--{flag} {unmatched[0]} matches no key of {arguments.source}; * stands for any text")
    return matches


def _is_wanted(component: str, checkpoint: Checkpoint, included: Matches, excluded: Matches) -> bool:
    """Tells whether to quantize a component. A glob that begins with its name takes one that would be left alone."""
    entries = checkpoint.entries.values()
    if checkpoint.has_fp8 or checkpoint.entries.keys() <= set().union(*excluded.values()):
        return False
    is_named = any(glob.partition(".")[0] == component for glob in included)
    return is_named or is_worth_quantizing(component, sum(math.prod(entry.shape) for entry in entries))


def _quantize(
    checkpoint: Checkpoint,
    included: Matches,
    excluded: Matches,
    path: str | Path,
    text: str | None,
    arguments: argparse.Namespace,
) -> None:
    entries, ties = checkpoint.entries, checkpoint.ties
    granularity = arguments.granularity or WRITERS[arguments.format or "native"].default_granularity
    recipe = Recipe(granularity, arguments.activations, _DTYPES[arguments.dtype])
    before = sum(storage_bytes(entry.meta()) for name, entry in entries.items() if name not in ties)
    chosen, method = _choose(checkpoint, included, excluded, recipe, arguments.source)
    new = {name: quantized(name, entries[name], recipe, transposed) for name, transposed in chosen.items()}
    arguments.format = arguments.format or default_format(checkpoint, new, recipe, arguments)
    new, _ = storable(checkpoint, new, recipe, output.save_options(arguments))
    entries.update(new)
    print(f"Weights are chosen {method}.", flush=True)
    if text is None:
        count, after = len(new.keys() - ties.keys()), output.write(checkpoint, path, arguments)
    else:
        report = fit_and_save(checkpoint, new, recipe, text, arguments)
        count = sum(not weight.skipped for weight in report.weights)
        before, after = report.bytes_before, report.bytes_after
    print(f"{count} weights quantized: {format_bytes(before)} -> {format_bytes(after)} in {arguments.out}")


def _choose(
    checkpoint: Checkpoint, included: Matches, excluded: Matches, recipe: Recipe, source: str
) -> tuple[dict[str, bool], str]:
    chosen, method = choose_weights(checkpoint, recipe, set().union(*included.values()))
    for glob, keys in included.items():
        if keys.isdisjoint(chosen):
            raise ValueError(f"--include {glob} matches no dense weight that can be quantized")
    if not chosen:
        advice = "; it is fp8 already, so use `float8 convert`" if checkpoint.has_fp8 else ""
        raise ValueError(f"{source} has no weights to quantize{advice}")
    holders = {checkpoint.holder_of(key) for keys in excluded.values() for key in keys}
    if not (left := {key: turned for key, turned in chosen.items() if checkpoint.holder_of(key) not in holders}):
        raise ValueError(f"--exclude leaves no weight of {source} to quantize")
    return left, method
