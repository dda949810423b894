"""Show a checkpoint's format, recipes and sizes, without reading its weights."""

import argparse
import collections
import json
from typing import Any

from float8.checkpoint import Checkpoint
from float8.checkpoint.folder.pipelines import Pipeline
from float8.checkpoint.formats.native import describe
from float8.cli.output import add_source, open_source
from float8.metadata import dtype_name
from float8.model.conversion import storage_bytes
from float8.model.report import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, "PATH")
    parser.add_argument("--json", action="store_true", help="print every tensor, as JSON")


def run(arguments: argparse.Namespace) -> None:
    source = open_source(arguments)
    if isinstance(source, Pipeline):
        summaries = {name: _summary(source.open(name)) for name in source.models}
        tables = (f"{name}\n{_table(summary)}" for name, summary in summaries.items())
        print(json.dumps({"components": summaries}, indent=2) if arguments.json else "\n\n".join(tables))
    else:
        summary = _summary(source)
        print(json.dumps(summary, indent=2) if arguments.json else _table(summary))


def _summary(checkpoint: Checkpoint) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, entry in checkpoint.entries.items():
        recipe = describe(entry) if entry.recipe else {}
        tensors[name] = {
            "shape": list(entry.shape),
            "dtype": recipe.pop("original_dtype", dtype_name(entry.dtype)),
            "transposed": recipe.pop("transposed", False),
            "recipe": recipe or None,
            "bytes": 0 if name in checkpoint.ties else storage_bytes(entry.meta()),
            "tied_to": checkpoint.ties.get(name),
        }
    return {"format": checkpoint.format, "bytes": sum(each["bytes"] for each in tensors.values()), "tensors": tensors}


def _table(summary: dict[str, Any]) -> str:
    groups = collections.defaultdict(list)
    for tensor in summary["tensors"].values():
        groups[_storage(tensor)].append(tensor["bytes"])
    lines = [f"format: {summary['format']}", "tensors      size  storage"]
    for storage, sizes in sorted(groups.items(), key=lambda group: -sum(group[1])):
        lines.append(f"{len(sizes):7}  {format_bytes(sum(sizes)):>8}  {storage}")
    return "\n".join([*lines, f"{len(summary['tensors']):7}  {format_bytes(summary['bytes']):>8}  in all"])


def _storage(tensor: dict[str, Any]) -> str:
    if tensor["tied_to"] or not (recipe := tensor["recipe"]):
        return "tied to another" if tensor["tied_to"] else tensor["dtype"]
    granularity = recipe["granularity"]
    parts = [f"{recipe['dtype']} for {tensor['dtype']}"]
    parts += [f"granularity {granularity if isinstance(granularity, str) else 'x'.join(map(str, granularity))}"]
    parts += [f"activations {recipe['activations']}"]
    if recipe["activation_cap"] is not None:
        parts.append(f"capped at {recipe['activation_cap']}")
    if recipe["fast_accumulation"]:
        parts.append("fast accumulation")
    if tensor["transposed"]:
        parts.append("transposed")
    return ", ".join(parts)
