"""Implements the `float8` command.

A subcommand is a module whose docstring is its help, with `add_arguments(parser)` and `run(arguments)`, which may
return an exit status. A ValueError, an OSError or a missing package is shown as one line.
"""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from float8.cli import check, compare, convert, inspect, quantize

SUBCOMMANDS: list[Any] = [quantize, compare, convert, inspect, check]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="float8", description="FP8 weights that simply work in PyTorch.")
    parser.add_argument("--version", action="version", version=check.release(), help="show the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in SUBCOMMANDS:
        name, summary = module.__name__.rpartition(".")[2], (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__)
        subparser.set_defaults(run=module.run)
        module.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"float8: warning: {message}", file=sys.stderr)
            return arguments.run(arguments) or 0
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
        return 1
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"float8: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
