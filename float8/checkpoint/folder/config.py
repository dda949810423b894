"""Reads and edits the parts of config.json that say how the weights are stored."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from float8.metadata import DTYPES, blame, dtype_name, get, read_json
from float8.recipe import DENSE_DTYPES

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_TEXT_CONFIGS = ("text_config", "decoder", "generator", "llm_config", "language_config", "thinker_config")
# transformers skips a quant_method that it does not know, and would run the data without its scales. An unknown entry
# in `fusion_config` does stop it, with an error that quotes the entry.
GUARD = "float8. Open this checkpoint with float8.from_pretrained, or first run: from float8 import Float8Config"


@dataclass
class Config:
    file: Path  # which need not exist
    fields: dict[str, Any] | None = None
    quantization: dict[str, Any] = field(default_factory=dict)
    method: str | None = None
    dtype: torch.dtype | None = None


def read_config(folder: Path | None) -> Config:
    file = Path(folder or "", "config.json")
    if folder is None or not file.is_file():
        return Config(file)
    with blame(file):
        sections = list(_sections(fields := read_json(file)))
        candidates = (get(section, key, dict, {}) for section in sections for key in QUANTIZATION_KEYS)
        found: dict[str, Any] = next(filter(None, candidates), {})
        dtypes = (DTYPES.get(str(each.get(key))) for each in sections for key in ("dtype", "torch_dtype"))
        dtype = next((each for each in dtypes if each in DENSE_DTYPES), None)
        return Config(file, fields, found, get(found, "quant_method", str, None), dtype)


def config_in(folder: Path) -> dict[str, Any]:
    """Returns the fields of the folder's config.json, and none if there is no such file."""
    return read_json(file) if (file := folder / "config.json").is_file() else {}


def _sections(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield fields
    for key in _TEXT_CONFIGS:
        if isinstance(fields.get(key), dict):
            yield from _sections(fields[key])


def without_quantization(fields: dict[str, Any]) -> dict[str, Any]:
    fields = copy.deepcopy(fields)
    for section, key in itertools.product(_sections(fields), QUANTIZATION_KEYS):
        section.pop(key, None)
    set_guard(fields, None)
    return fields


def setting(fields: dict[str, Any], key: str) -> Any:
    """Looks a key up in a config, and then in that of its language model."""
    return next((section[key] for section in _sections(fields) if key in section), None)


def with_dtype(fields: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Returns the config with this dtype, which also goes into the configs of the model's parts."""
    nested = {key: with_dtype(value, dtype) for key, value in fields.items() if isinstance(value, dict)}
    return fields | nested | {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if fields.get(key)}


def set_guard(fields: dict[str, Any], guard: str | None) -> None:
    fusions = {
        name: on for name, on in get(fields, "fusion_config", dict, {}).items() if not name.startswith("float8.")
    }
    fields.pop("fusion_config", None)
    if fusions or guard:
        fields["fusion_config"] = fusions | ({guard: True} if guard else {})
