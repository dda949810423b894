"""Implements the `float8` command.

A subcommand is a module whose docstring is its help, with `add_arguments(parser)` and `run(arguments)`, which may
return an exit status. A ValueError, an OSError or a missing package is shown as one line.
"""

import argparse
import importlib.metadata
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from float8.cli import check, compare, convert, inspect, quantize

SUBCOMMANDS: list[Any] = [quantize, compare, convert, inspect, check]


class _Version(argparse.Action):
    """Looks the version up only on request, so that the command also runs from a checkout that is not installed."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("float8", importlib.metadata.version("float8"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="float8", description="FP8 weights that simply work in PyTorch.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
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
