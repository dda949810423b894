"""`quantize --calibration`: unlike the rest of that subcommand, it loads the whole model."""

import argparse
import glob
import warnings
from collections.abc import Collection

from float8.checkpoint import Checkpoint, save
from float8.cli import language_model, output
from float8.model import quantize_
from float8.model._transformers import destinations
from float8.model.metadata import some
from float8.model.report import Report
from float8.recipe import Recipe


def fit_and_save(
    checkpoint: Checkpoint, keys: Collection[str], recipe: Recipe, text: str, arguments: argparse.Namespace
) -> Report:
    """Quantizes the parameters that are made only of these keys."""
    model = language_model.load(
        arguments.source, arguments, revision=arguments.revision, plain_cast=arguments.plain_cast
    )
    batches = language_model.batches(text, model, arguments)
    found, loaded = destinations(checkpoint.entries, model), set(model.state_dict())
    if unused := [key for key, destination in found.items() if destination.parameter not in loaded]:
        warnings.warn(f"{type(model).__name__} has no use for {some(unused)}, which are not written", stacklevel=1)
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
    save(model, arguments.out, **output.save_options(arguments)._asdict())
    return report
