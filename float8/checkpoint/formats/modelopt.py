"""NVIDIA's ModelOpt. Its settings are in config.json or, from older releases, only in hf_quant_config.json."""

from typing import Any

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import layer_of, pair, refuse_other_schemes
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import blame, get, read_json, sizes

_SIDE_FILE = "hf_quant_config.json"


def _detect(raw: RawCheckpoint) -> bool:
    has_side_file = raw.folder is not None and (raw.folder / _SIDE_FILE).is_file()
    return raw.config.method == "modelopt" if raw.config.method else has_side_file


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    refuse_other_schemes(raw.tensors)
    file, config = raw.config.file, raw.config.quantization
    if not raw.config.method:
        with blame(file := file.with_name(_SIDE_FILE)):
            check_settings(side_file := read_json(file), "quantization")
            config = get(side_file, "quantization", dict)

    def build(parts: scales.Parts) -> Entry:
        with blame(file, parts.name):
            settings = _settings_of(layer_of(parts.name), config)
            (size,) = sizes([get(settings, "group_size", int, 128)], "group_size")
            schemes = {
                "FP8": (scales.TENSOR, "static"),
                "FP8_PER_CHANNEL_PER_TOKEN": (scales.ROW, "auto"),
                "FP8_PB_WO": ((size, size), "none"),
                "FP8_PB": ((size, size), "auto"),
                "FP8_BLOCK_SCALES": ((size, size), "auto"),
                "MXFP8": (scales.MX, "auto"),
            }
            if (algorithm := get(settings, "quant_algo", str).upper()) not in schemes:
                raise ValueError(f"quant_algo {algorithm} is not one of {', '.join(schemes)}")
            for fields in (config, settings):  # `config_groups` repeats `quant_algo` for other readers
                check_settings(fields, "quant_algo", "group_size", "quantized_layers", "config_groups")
        return parts.weight(*schemes[algorithm])

    return pair(raw, build)


def _settings_of(layer: str, config: dict[str, Any]) -> dict[str, Any]:
    """Returns a layer's settings. With mixed precision, experts are listed under the name of their module."""
    listed = get(config, "quantized_layers", dict, {})
    names = (layer.rsplit(".", depth)[0] for depth in range(layer.count(".") + 1))
    return next((get(listed, name, dict) for name in names if name in listed), config)


FORMAT = Format("modelopt", _read, _detect, config_file=_SIDE_FILE)
