"""This package's own formats, which docs/format.md specifies. Whatever they have stored must open for ever."""

import json
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint.formats.base import Format, RawCheckpoint, Writer
from float8.checkpoint.formats.scales import Parts
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.io.pickles import StandIn
from float8.checkpoint.io.torch_file import TorchFile
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import DTYPES, CheckpointError, blame, dtype_name, expect, get, parse_json, sizes
from float8.recipe import FORMATS, Recipe, block_of, grid_shape
from float8.tensor import Float8Tensor
from float8.tensor.base import PICKLE_VERSION

VERSION = 1
KEY = "float8"
_RECIPE_FIELDS = ("granularity", "activations", "dtype", "fast_accumulation", "activation_cap")
# Bounds that merely chose the scale. Any other unknown field might change the values, so it is refused.
_RETIRED_FIELDS = ("hp_value_lb", "hp_value_ub")


class Native(Writer):
    keeps_ties = True

    def split(self, name: str, w: Float8Tensor) -> dict[str, Tensor]:
        parts = {name: w._unflattened(w._qdata), f"{name}_scale": w._scale}
        return parts if w.input_scale is None else parts | {f"{name}_input_scale": w.input_scale}

    def metadata(self, entries: dict[str, Entry], ties: dict[str, str]) -> dict[str, str]:
        weights = {name: describe(entry) for name, entry in entries.items() if entry.recipe}
        return {KEY: json.dumps({"version": VERSION, "weights": weights, "ties": ties}, separators=(",", ":"))}


def describe(entry: Entry) -> dict[str, Any]:
    fields = {name: getattr(entry.recipe, name) for name in _RECIPE_FIELDS}
    fields["dtype"] = dtype_name(fields["dtype"])
    return fields | {"original_dtype": dtype_name(entry.dtype), "transposed": entry.transposed}


def _detect(raw: RawCheckpoint) -> bool:
    return any(KEY in metadata for metadata in raw.metadata.values())


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    raw.claimed_metadata.add(KEY)
    if raw.config.method == KEY:
        with blame(raw.config.file):
            check_settings(raw.config.quantization)
    entries, (weights, aliases) = raw.tensors, _descriptions(raw)
    for name, (file, fields) in weights.items():
        with blame(file, name):
            entries[name] = _stored_weight(name, fields, entries)
    for alias, (file, name) in aliases.items():
        if not isinstance(name, str) or name not in entries or name in aliases or alias in entries:
            raise CheckpointError(f"it cannot be tied to {name!r}, which must be stored in its place", file, alias)
        entries[alias], raw.ties[alias] = entries[name], name
    for name, entry in entries.items():
        if entry.dtype in FORMATS and f"{name}_scale" in entries:
            raise CheckpointError("this scale is unclaimed: the metadata omits its weight", entry.file, f"{name}_scale")
    return entries


def _descriptions(raw: RawCheckpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the weights and the ties, each with its file. save_pretrained repeats all of them in every shard."""
    sections: dict[str, dict[str, Any]] = {"weights": {}, "ties": {}}
    for file, metadata in raw.distinct_metadata():
        with blame(file):
            if KEY not in metadata:
                raise ValueError("this shard lacks the float8 metadata that the others have")
            header = parse_json(metadata[KEY])
            _check_version(get(header, "version", int), VERSION)
            _check_fields(header, ("version", *sections))
            for section, found in sections.items():
                for name, value in get(header, section, dict).items():
                    first_file, first_value = found.setdefault(name, (file, value))
                    if first_file != file and first_value != value:
                        raise CheckpointError(f"{first_file.name} describes it differently", file, name)
    return sections["weights"], sections["ties"]


def _stored_weight(name: str, fields: Any, entries: dict[str, Entry]) -> Entry:
    _check_fields(fields, (*_RECIPE_FIELDS, "original_dtype", "transposed"))
    if name not in entries or f"{name}_scale" not in entries:
        raise ValueError(f"its {'scale' if name in entries else 'data'} is missing")
    recipe = _recipe(fields, _named_dtype(fields, "dtype"))
    scale, input_scale = entries.pop(f"{name}_scale"), entries.pop(f"{name}_input_scale", None)
    parts = Parts(name, entries[name], scale, input_scale, _named_dtype(fields, "original_dtype"))
    return _weight(parts, recipe, get(fields, "transposed", bool))


def _unpickle(name: str, call: StandIn, file: TorchFile) -> Entry:
    version, fields = call.args if len(call.args) == 2 else (None, {})
    _check_version(expect(version, int, "the version"), PICKLE_VERSION)
    known = ("recipe", "codes", "scale", "input_scale", "dtype", "transposed", "is_parameter", "requires_grad")
    _check_fields(fields, known)
    _check_fields(options := get(fields, "recipe", dict), _RECIPE_FIELDS)
    recipe = _recipe(options, get(options, "dtype", torch.dtype))
    codes, scale = file.tensor(fields.get("codes")), file.tensor(fields.get("scale"))
    if codes.dtype != torch.uint8:
        raise ValueError(f"its codes are {dtype_name(codes.dtype)}, not uint8")
    data = codes.then(lambda tensor: tensor.view(recipe.dtype), dtype=recipe.dtype)
    input_scale = None if fields.get("input_scale") is None else file.tensor(fields["input_scale"])
    parts = Parts(name, data, scale, input_scale, get(fields, "dtype", torch.dtype))
    return _weight(parts, recipe, get(fields, "transposed", bool))


def _weight(parts: Parts, recipe: Recipe, transposed: bool) -> Entry:
    scale = parts.required_scale()
    is_convolution = len(parts.data.shape) > len(scale.shape) == 2 and not transposed
    entry = parts.filters(recipe) if is_convolution else parts.matrices(recipe, transposed)
    grid = grid_shape(entry.stored_shape, block_of(recipe))
    if (scale.shape, scale.dtype) != (grid, torch.float32):
        raise ValueError(f"its scale is {list(scale.shape)} of {dtype_name(scale.dtype)}, not {list(grid)} of float32")
    return entry


def _recipe(fields: dict[str, Any], dtype: torch.dtype) -> Recipe:
    granularity = get(fields, "granularity", str | list | tuple)
    return Recipe(
        granularity if isinstance(granularity, str) else sizes(granularity, "the granularity", 2),
        get(fields, "activations", str),
        dtype,
        get(fields, "fast_accumulation", bool),
        get(fields, "activation_cap", int | float, None),
    )


def _named_dtype(fields: dict[str, Any], key: str) -> torch.dtype:
    if (name := get(fields, key, str)) not in DTYPES:
        raise ValueError(f"its {key} {name!r} is unknown")
    return DTYPES[name]


def _check_version(version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"it was written by a newer release of float8, in version {version} of the format. This release reads "
            f"up to version {newest}: upgrade float8"
        )
    if version < 1:
        raise ValueError(f"there is no version {version} of the format")


def _check_fields(fields: Any, known: tuple[str, ...]) -> None:
    for name in expect(fields, dict, "its metadata"):
        if name not in known and name not in _RETIRED_FIELDS:
            raise ValueError(f"its metadata has the unknown field {name!r}")


FORMAT = Format(
    "native", _read, _detect, Native, records_transposition=True, pickle_function="float8._rebuild", unpickle=_unpickle
)
