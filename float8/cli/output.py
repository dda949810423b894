"""Opens SOURCE and writes OUT for the subcommands that take checkpoints, and declares their shared arguments."""

import argparse
import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from float8.checkpoint import Checkpoint, open_checkpoint
from float8.checkpoint.folder.dense_source import overwrites, paths_of
from float8.checkpoint.folder.pipelines import Pipeline, new_pipeline, open_checkpoint_or_pipeline
from float8.checkpoint.intended_readers import READERS
from float8.checkpoint.io.hub import HubOptions
from float8.checkpoint.writing import FILE_SUFFIXES, MAX_SHARD_SIZE, SaveOptions, write_checkpoint
from float8.model.progress import ProgressBar
from float8.model.report import format_bytes

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "KI": 2**10, "MI": 2**20, "GI": 2**30}


def add_source(parser: argparse.ArgumentParser, metavar: str = "SOURCE") -> None:
    parser.add_argument(
        "source", metavar=metavar, help="a file, the folder of a model or a pipeline, or a name on the Hugging Face hub"
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub; default: main")
    parser.add_argument("--plain-cast", action="store_true", help="its fp8 weights never had scales, however large")


def open_source(arguments: argparse.Namespace, activations: str | None = None) -> Checkpoint | Pipeline:
    hub = HubOptions(revision=arguments.revision)
    if Path(getattr(arguments, "out", "")).suffix in FILE_SUFFIXES:  # which cannot hold a pipeline
        return open_checkpoint(arguments.source, activations, hub, plain_cast=arguments.plain_cast)
    return open_checkpoint_or_pipeline(arguments.source, activations, hub, plain_cast=arguments.plain_cast)


def checkpoints_in(source: Checkpoint | Pipeline) -> dict[str, Checkpoint]:
    """Returns a pipeline's models by their names, or a lone checkpoint under the empty name."""
    return {name: source.open(name) for name in source.models} if isinstance(source, Pipeline) else {"": source}


def for_component(arguments: argparse.Namespace, name: str) -> argparse.Namespace:
    paths = {"source": f"{arguments.source}/{name}", "out": str(Path(arguments.out, name))}
    return argparse.Namespace(**vars(arguments) | paths)


def add_arguments(parser: argparse.ArgumentParser, **format_options: Any) -> None:
    add_source(parser)
    parser.add_argument("out", metavar="OUT", help="a folder, or one file if it ends in .safetensors")
    parser.add_argument("--format", **format_options)
    parser.add_argument("--max-shard-size", type=size, default=MAX_SHARD_SIZE, metavar="SIZE", help="default: 5GB")
    parser.add_argument(
        "--requantize", action="store_true", help="round fp8 weights again if the format cannot hold them as they are"
    )
    parser.add_argument(
        "--reader", choices=READERS, help="the program that is to open it; default: those that the format is for"
    )
    parser.add_argument("--overwrite-source", action="store_true", help="let lossy weights replace those of SOURCE")


def save_options(arguments: argparse.Namespace) -> SaveOptions:
    return SaveOptions(arguments.format, arguments.requantize, arguments.max_shard_size, arguments.reader)


def protect_source(checkpoint: Checkpoint, arguments: argparse.Namespace) -> None:
    if not arguments.overwrite_source and overwrites(Path(arguments.out).expanduser(), paths_of(checkpoint)):
        raise ValueError(
            f"{arguments.out} holds the weights of {arguments.source}, which could not be got back. "
            "Choose another OUT, or pass --overwrite-source"
        )


@contextlib.contextmanager
def pipeline_output(source: Pipeline, written: Collection[str], arguments: argparse.Namespace) -> Iterator[Path]:
    """Gives a folder for the models that are `written`. With the rest of the source, it then replaces OUT."""
    with new_pipeline(Path(arguments.out).expanduser()) as staged:
        yield staged
        source.copy_rest(staged, written, keeps_dtypes=arguments.format != "dense")


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]I?|)B?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GB, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def write(checkpoint: Checkpoint, path: str | Path, arguments: argparse.Namespace) -> int:
    bar = ProgressBar(lambda done, total: f"{format_bytes(done):>8} of {format_bytes(total)}")
    try:
        return write_checkpoint(checkpoint, path, save_options(arguments), bar.show)
    except OSError as error:
        raise OSError(f"{arguments.out} was not written: {error}") from None
    finally:
        bar.close()
