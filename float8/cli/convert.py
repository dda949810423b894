"""Write a checkpoint in another format, one tensor at a time. The fp8 data does not change."""

import argparse

from float8.cli import output
from float8.model.report import format_bytes
from float8.recipe import ACTIVATION_MODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_arguments(parser)
    parser.add_argument("--activations", choices=ACTIVATION_MODES, help="default: the checkpoint's own")


def run(arguments: argparse.Namespace) -> None:
    checkpoint = output.open_source(arguments, arguments.activations)
    if not any(entry.recipe for entry in checkpoint.entries.values()):
        raise ValueError(f"{arguments.source} has no fp8 weights; use `float8 quantize`")
    size = output.write(checkpoint, arguments)
    print(f"{checkpoint.format} -> {arguments.format}: {format_bytes(size)} in {arguments.out}")
