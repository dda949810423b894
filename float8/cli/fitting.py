"""Implements `quantize --calibration`, which unlike the rest of that subcommand loads the whole model."""

import argparse
import glob
from collections.abc import Collection

from float8._compat._transformers import destinations
from float8.checkpoint import Checkpoint
from float8.checkpoint.saving import write_model
from float8.cli import language_model, output
from float8.model.conversion import quantize_
from float8.model.report import Report
from float8.recipe import Recipe


def fit_and_save(
    checkpoint: Checkpoint, keys: Collection[str], recipe: Recipe, text: str, arguments: argparse.Namespace
) -> Report:
    """Fits the parameters that are made only of these keys to the text, and writes the model."""
    model = language_model.load(
        arguments.source, arguments, revision=arguments.revision, plain_cast=arguments.plain_cast
    )
    batches = language_model.batches(text, model, arguments)
    found, loaded = destinations(checkpoint.entries, model), set(model.state_dict())
    # Servers have a use for some of these, such as the layers that predict further tokens.
    unused = {key: checkpoint.entries[key] for key, to in found.items() if to.parameter not in loaded}
    chosen, dense = (
        {name for key, destination in found.items() if (key in keys) == side for name in destination.parameters}
        for side in (True, False)
    )

    print(f"Fitting to {sum(batch['input_ids'].numel() for batch in batches):,} tokens on {model.device}.", flush=True)
    overrides = {glob.escape(name): recipe for name in sorted(chosen - dense)}
    report = quantize_(model, recipe, lambda module, name: False, overrides=overrides, batches=batches)
    for weight in report.weights:
        if weight.fallback:
            print(f"{weight.name} is rounded to nearest: {weight.fallback}")
    write_model(model, arguments.out, output.save_options(arguments), checkpoint.folder, unused)
    return report
