"""Write a checkpoint in another format, one tensor at a time. The fp8 data does not change."""

import argparse

from float8.checkpoint.pipelines import Pipeline
from float8.cli import output
from float8.model.report import format_bytes
from float8.recipe import ACTIVATION_MODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_arguments(parser)
    parser.add_argument("--activations", choices=ACTIVATION_MODES, help="default: the checkpoint's own")


def run(arguments: argparse.Namespace) -> None:
    source = output.open_source(arguments, arguments.activations)
    checkpoints = {name: source.open(name) for name in source.models} if isinstance(source, Pipeline) else {"": source}
    checkpoints = {name: each for name, each in checkpoints.items() if any(e.recipe for e in each.entries.values())}
    if not checkpoints:
        raise ValueError(f"{arguments.source} has no fp8 weights; use `float8 quantize`")
    for name, checkpoint in checkpoints.items():
        own = output.for_component(arguments, name) if name else arguments
        size = format_bytes(output.write(checkpoint, own.out, own))
        print(f"{checkpoint.format} -> {own.format}: {size} in {own.out}")
    if isinstance(source, Pipeline):
        source.copy_rest(arguments.out, written=checkpoints)
