"""Intel's AutoRound: FP8 per tensor, row, group or block, and MXFP8."""

import re
from typing import Any

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import layer_of, pair
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import blame, expect, get, regex, sizes
from float8.recipe import Block, grid_shape

_WEIGHTS = ("bits", "data_type", "group_size", "sym")
_ACTIVATIONS = tuple(f"act_{name}" for name in (*_WEIGHTS, "dynamic"))
# These repeat the scheme for other readers, or say which layers have it.
_REPEATED = ("packing_format", "weight_block_size", "activation_scheme", "block_name_to_quantize")
_TUNING = (
    *("autoround_version", "model_free", "dataset", "nsamples", "seqlen", "batch_size", "gradient_accumulate_steps"),
    *("iters", "lr", "minmax_lr", "amp", "low_gpu_mem_usage"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input"),
)
_CACHE = ("static_kv_dtype", "static_kv_granularity", "static_attention_dtype", "static_attention_granularity")


def _detect(raw: RawCheckpoint) -> bool:
    """Also takes AutoRound's export for `quant_method: "fp8"`, which has all the same settings."""
    method, has_version = raw.config.method, "autoround_version" in raw.config.quantization
    return bool(raw.fp8_keys()) and (method == "auto-round" or (method == "fp8" and has_version))


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    config = raw.config.quantization
    with blame(raw.config.file):
        check_settings(config, *_WEIGHTS, *_ACTIVATIONS, *_REPEATED, *_TUNING, *_CACHE, "extra_config")
        by_name = get(config, "extra_config", dict, {})
        for name, fields in by_name.items():  # A dense layer may be rotated too.
            with blame(raw.config.file, name):
                check_settings(fields, *_WEIGHTS, *_ACTIVATIONS)
        by_pattern = {regex(name, f"the pattern {name}"): by_name[name] for name in by_name if set(name) & set("*^$")}

    def build(parts: scales.Parts) -> Entry:
        layer = layer_of(parts.name)
        matches = (fields for pattern, fields in by_pattern.items() if pattern.search(layer))
        scheme = config | by_name.get(layer, next(matches, {}))
        with blame(raw.config.file, parts.name):
            _require_fp8(scheme, "")
            block, activations = _block(scheme.get("group_size")), _activations(scheme)
        if len((scale := parts.required_scale()).shape) == 1:  # The scales of groups are flattened.
            parts = parts._replace(scale=scales.reshaped(scale, grid_shape(parts.data.shape, block)))
        return parts.weight(block, activations)

    return pair(raw, build)


def _require_fp8(scheme: dict[str, Any], prefix: str) -> None:
    kind, bits = get(scheme, f"{prefix}data_type", str), get(scheme, f"{prefix}bits", int)
    if bits != 8 or not re.match(r"(mx_|block_)?fp", kind) or not get(scheme, f"{prefix}sym", bool, True):
        raise ValueError(f"its {prefix}data_type is {kind} with {bits} bits, which is not symmetric fp8")


def _block(group_size: Any) -> Block:
    if isinstance(group_size, list):
        return sizes(group_size, "group_size", 2)
    whole = {0: scales.TENSOR, -1: scales.ROW}.get(expect(group_size, int, "group_size"))
    return whole or sizes([1, group_size], "the block of group_size")


def _activations(scheme: dict[str, Any]) -> str:
    if get(scheme, "act_bits", int, 16) >= 16:
        return "none"
    _require_fp8(scheme, "act_")
    return "auto" if get(scheme, "act_dynamic", bool, True) else "static"


FORMAT = Format("auto-round", _read, _detect)
