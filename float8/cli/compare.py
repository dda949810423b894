"""Measure how far a quantized language model's predictions are from the original's.

Use a text that the weights were not fitted to.
"""

import argparse
import dataclasses
import json
import math
from typing import Any

from float8.accuracy.comparison import compare
from float8.cli import language_model, text_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dense", metavar="DENSE", help="the original: a folder, or a name on the Hugging Face hub")
    parser.add_argument("quantized", metavar="QUANTIZED", help="likewise, in any format")
    parser.add_argument("--text", metavar="TEXT_FILE", help="UTF-8; default: a few pages of Python's own documentation")
    parser.add_argument("--revision", help="of DENSE on the hub; default: main")
    parser.add_argument(
        "--activations",
        choices=("dynamic", "none"),
        default="dynamic",
        help="how to run weights that leave it open; default: dynamic, which rounds them to fp8 as a server does",
    )
    language_model.add_arguments(parser, windows=4)
    parser.add_argument("--no-layers", action="store_true", help="skip the ranking, which needs a backward pass")
    parser.add_argument("--json", action="store_true", help="print the figures and every layer, as JSON")


def run(arguments: argparse.Namespace) -> None:
    text = text_files.read_text(arguments.text) if arguments.text else _default_text()
    reference = language_model.load(arguments.dense, arguments, revision=arguments.revision)
    model = language_model.load(arguments.quantized, arguments)
    batches = language_model.batches(text, reference, arguments)
    result = compare(reference, model, batches, activations=arguments.activations, layers=not arguments.no_layers)
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    if arguments.json:
        fields = dataclasses.asdict(result, dict_factory=_without_nan)
        print(json.dumps({"tokens": tokens, "activations": arguments.activations} | fields, indent=2))
    else:
        source = arguments.text or "Python's documentation"
        print(f"Over {tokens:,} tokens of {source}, with --activations {arguments.activations}:\n\n{result}")


def _default_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _without_nan(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Spells NaN and inf as text, since JSON has no number for them and null says that there are no logits."""
    return {
        key: str(value) if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields
    }
