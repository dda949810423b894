"""Mistral's own layout: consolidated.safetensors, with its settings in params.json. Its keys are kept."""

import dataclasses
from pathlib import Path

from float8.checkpoint.folder.config import Config
from float8.checkpoint.formats import compressed_tensors
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import pair
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import blame, get, read_json, sizes

_SETTINGS = ("qformat_weight", "qscheme_weight", "qscheme_act", "qdynamic_act", "block_size_out", "block_size_in")


def _params_file(raw: RawCheckpoint) -> Path | None:
    files = (file.with_name("params.json") for file in raw.files if file.name.startswith("consolidated"))
    return next((file for file in files if file.is_file()), None)


def _detect(raw: RawCheckpoint) -> bool:
    if (file := _params_file(raw)) is None or not raw.fp8_keys():
        return False
    return any(map(read_json(file).get, ("quantization", "quantization_config")))


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    with blame(file := _params_file(raw) or raw.config.file):
        params = read_json(file)
        settings = get(params, "quantization", dict, None) or get(params, "quantization_config", dict)
        raw = dataclasses.replace(raw, config=Config(file, quantization=settings))
        if "config_groups" in settings:
            return compressed_tensors.FORMAT.read(raw)
        if (form := get(settings, "qformat_weight", str)) != "fp8_e4m3":
            raise ValueError(f"its qformat_weight is {form!r}, not 'fp8_e4m3'")
        check_settings(settings, *_SETTINGS)
        block = None
        if settings.get("qscheme_weight") == "BLOCK":
            block = sizes([settings.get("block_size_out"), settings.get("block_size_in")], "the block size", 2)
    # Older releases say nothing, and may have input scales.
    is_static = settings.get("qscheme_act") == "TENSOR" and not settings.get("qdynamic_act")
    return pair(raw, lambda parts: parts.weight(block, "static" if is_static or parts.input_scale else "auto"))


FORMAT = Format("mistral", _read, _detect)
