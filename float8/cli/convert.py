"""Write a checkpoint in another format, one tensor at a time.

The fp8 data does not change, except with --format dense, which gives plain bfloat16.
"""

import argparse
import re
from pathlib import Path

from float8.checkpoint import Checkpoint
from float8.checkpoint.folder.pipelines import Pipeline
from float8.checkpoint.writing import WRITERS
from float8.cli import output
from float8.cli.formats import format_for
from float8.model.report import format_bytes
from float8.recipe import ACTIVATION_MODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_arguments(parser, choices=WRITERS, help="default: the one for --reader, or else native")
    parser.add_argument("--activations", choices=ACTIVATION_MODES, help="default: the checkpoint's own")


def run(arguments: argparse.Namespace) -> None:
    arguments.format = arguments.format or format_for(arguments.reader) or "native"
    source = output.open_source(arguments, arguments.activations)
    is_to_dense = arguments.format == "dense"
    checkpoints = {"": source} if is_to_dense and isinstance(source, Checkpoint) else _with_fp8_weights(source)
    if not checkpoints:
        raise ValueError(f"{arguments.source} has no fp8 weights; use `float8 quantize`")
    originals = _with_fp8_weights(output.open_source(arguments)) if arguments.activations else checkpoints
    for name, original in originals.items():
        is_static = any(entry.recipe and entry.recipe.activations == "static" for entry in original.entries.values())
        if is_to_dense or arguments.requantize or (is_static and arguments.activations not in (None, "static")):
            output.protect_source(original, output.for_component(arguments, name) if name else arguments)
    if not isinstance(source, Pipeline):
        _convert(source, arguments.out, arguments)
        return
    with output.pipeline_output(source, checkpoints, arguments) as staged:
        for name, checkpoint in checkpoints.items():
            _convert(checkpoint, staged / name, output.for_component(arguments, name))


def _with_fp8_weights(source: Checkpoint | Pipeline) -> dict[str, Checkpoint]:
    return {name: each for name, each in output.checkpoints_in(source).items() if each.has_fp8}


def _convert(checkpoint: Checkpoint, path: str | Path, arguments: argparse.Namespace) -> None:
    try:
        size = format_bytes(output.write(checkpoint, path, arguments))
    except ValueError as error:
        if not re.search("--exclude|Use granularity|Use the default recipe", str(error)):
            raise
        advice = "`float8 quantize` chooses layers and recipes, from the original or from `convert --format dense`"
        raise ValueError(f"{error}. {advice}") from None
    print(f"{checkpoint.format} -> {arguments.format}: {size} in {arguments.out}")
