"""AMD's Quark."""

import dataclasses
import fnmatch
import re
from typing import Any

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import layer_of, pair
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import CheckpointError, blame, get, sizes
from float8.recipe import Block

_SECTIONS = ("global_quant_config", "layer_quant_config", "layer_type_quant_config", "algo_config", "export")
# A scheme that is not `symmetric` comes with a weight_zero_point, which is refused.
_SPEC = ("dtype", "qscheme", "ch_axis", "group_size", "block_size", "is_dynamic", "symmetric", "mx_element_dtype")
_FOLDED_INTO_WEIGHTS = ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "qronos")
# Other settings of a rotation, such as r4 and online_r1_rotation, turn activations while the model runs.
_FOLDED_ROTATION = ("name", "r1", "r2", "rotation_size", "random", "random_r1", "random_r2", "trainable")
_ROTATED_LAYERS = ("scaling_layers", "backbone", "model_decoder_layers", "self_attn", "v_proj", "o_proj", "mlp")


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    config = raw.config.quantization
    with blame(raw.config.file):
        check_settings(config, *_SECTIONS)
        check_settings(export := get(config, "export", dict, {}), "weight_format", "pack_method")  # of 4-bit data
        if (form := get(export, "weight_format", str, "real_quantized")) != "real_quantized":
            raise ValueError(f"its weight_format is {form!r}, so the weights are not stored in fp8")
        algorithms = get(config, "algo_config", list | dict, [])
        for algorithm in [algorithms] if isinstance(algorithms, dict) else algorithms:
            if (name := get(algorithm, "name", str)) == "rotation":
                with blame(raw.config.file, "the rotation in algo_config"):
                    check_settings(algorithm, *_FOLDED_ROTATION, *_ROTATED_LAYERS)
            elif name not in _FOLDED_INTO_WEIGHTS:
                raise ValueError(f"its algo_config has {name!r}, which may change activations while the model runs")
        by_layer = get(config, "layer_quant_config", dict, {})
        default = get(config, "layer_type_quant_config", dict, {}).get("Linear") or config.get("global_quant_config")

    def build(parts: scales.Parts) -> Entry:
        layer = layer_of(parts.name)
        with blame(raw.config.file, parts.name):
            matches = (scheme for pattern, scheme in by_layer.items() if fnmatch.fnmatchcase(layer, pattern))
            scheme = by_layer.get(layer) or next(matches, default)
            weight, inputs = get(scheme, "weight", dict), get(scheme, "input_tensors", dict, None)
            for fields in filter(None, (weight, inputs)):
                if not (dtype := get(fields, "dtype", str)).startswith("fp8_"):
                    raise ValueError(f"its scheme uses {dtype}, which is not fp8")
                check_settings(fields, *_SPEC)
            check_settings(scheme, "weight", "input_tensors")
            block = _block(weight, len(parts.data.shape))
        return parts.weight(block, "none" if not inputs else "auto" if inputs.get("is_dynamic") else "static")

    return pair(dataclasses.replace(raw, tensors=_with_flat_names(raw.tensors)), build)


def _with_flat_names(tensors: dict[str, Entry]) -> dict[str, Entry]:
    """Renames the keys that some exports keep from memory, such as `weight_quantizer.scale` for `weight_scale`."""
    renamed: dict[str, Entry] = {}
    for key, entry in tensors.items():
        if (name := re.sub(r"_quantizer\.(scale|zero_point)$", r"_\1", key)) != key and name in tensors:
            raise CheckpointError(f"it is also stored as {name}", entry.file, key)
        renamed[name] = entry
    return renamed


def _block(weight: dict[str, Any], ndim: int) -> Block:
    scheme, axis = get(weight, "qscheme", str), get(weight, "ch_axis", int, None)
    if scheme == "per_tensor":
        return scales.TENSOR
    if scheme == "per_block":
        return sizes(weight.get("block_size"), "block_size", 2)
    if scheme == "per_channel" and axis in (None, 0, -2):
        return scales.ROW
    if scheme == "per_group" and axis in (None, -1, ndim - 1):
        return sizes([1, weight.get("group_size")], "the block of group_size")
    raise ValueError(f"the qscheme {scheme!r} along axis {axis} is not read")


FORMAT = Format("quark", _read)
