"""Pairs fp8 weights with their scales, by their keys."""

import math
import re
from collections.abc import Callable

import torch

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import RawCheckpoint
from float8.checkpoint.formats.scales import Parts
from float8.checkpoint.formats.settings import check_headers
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import CheckpointError, blame, dtype_name
from float8.recipe import FORMATS

# Beside `L.weight`, after `L.`; and after the whole name of any parameter.
_SCALE_LEAVES, _SCALE_ENDINGS = ("scale_weight", "qscale_weight"), ("_scale", "_scale_inv", "_weight_scale")
_INPUT_LEAVES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
_INPUT_ENDINGS = ("_input_scale", "_activation_scale")
_ALWAYS_A_SCALE = re.compile(r"(^|\.)(_?weight_scale(_inv)?|scale_weight|qscale_weight)$|\.weight:scale$")
_NOT_FP8 = re.compile(
    r"(^|\.)(weight_(packed|zero_point|g_idx|scale_2|global_scale)|qweight|qzeros|weight\.absmax|SCB"
    r"|_?pre_quant_scale|input_rotation)$"
)
# A checkpoint does not say which of its matrices are looked up rather than multiplied. These are their usual names.
EMBEDDING = re.compile(
    r"(^|\.)(wte|wpe|shared|relative_attention_bias|embed(_[a-z_]+)?|\w*(embeddings?|_embed|_emb))\.weight$"
)
# ModelOpt leaves what it calibrated with beside the scales that it derived from that.
_CALIBRATION = re.compile(r"(?P<layer>.*)(weight|input|output)_quantizer\._(?P<kind>amax|scale)")
_FOR_THE_CACHE = re.compile(r"(^|\.)((k|v|q|kv|prob|output|prob_output)_scale|\w+_fake_quantizer\.qscale_act)$")


def layer_of(name: str) -> str:
    return "" if name == "weight" else name.removesuffix(".weight")


def beside(name: str, leaf: str) -> str:
    """Returns the key of something else in the layer of the weight `name`."""
    return name.removesuffix("weight") + leaf


def is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def is_cache_scale(name: str) -> bool:
    return bool(_FOR_THE_CACHE.search(name))


def widened(data: Entry, dtype: torch.dtype) -> Entry:
    return data.then(lambda tensor: tensor.to(dtype), dtype=dtype)


def scale_keys(tensors: dict[str, Entry], name: str) -> tuple[list[str], list[str]]:
    """Returns the keys of a tensor's scales, and those of its input scales."""

    def present(leaves: tuple[str, ...], endings: tuple[str, ...]) -> list[str]:
        keys = [name + ending for ending in endings] + [beside(name, leaf) for leaf in leaves if is_weight(name)]
        return [key for key in keys if key in tensors and tensors[key].dtype not in FORMATS]

    leaves = _SCALE_LEAVES + ("scale",) * (tensors[name].dtype.itemsize == 1)  # a dense layer may own a "scale"
    return present(leaves, _SCALE_ENDINGS), present(_INPUT_LEAVES, _INPUT_ENDINGS)


def shared_scale_key(tensors: dict[str, Entry], name: str) -> str | None:
    """Finds the one scale `T.weight_scale` of a table that is stored in pieces, as `T.shard_0.weight` and so on."""
    whole = re.sub(r"\w+\.weight$", "weight", name)
    keys = (whole + ending for ending in _SCALE_ENDINGS if whole not in tensors)
    return next((key for key in keys if key in tensors and math.prod(tensors[key].shape) == 1), None)


def pair(raw: RawCheckpoint, build: Callable[[Parts], Entry]) -> dict[str, Entry]:
    """Hands each fp8 matrix with its scales to `build`. A scale that is left over is an error."""
    tensors, dtype = raw.tensors, raw.dense_dtype()
    refuse_other_schemes(tensors)
    entries = dict(tensors)
    for name, data in tensors.items():
        if name not in entries or data.recipe is not None:
            continue
        own, inputs = scale_keys(tensors, name)
        with blame(data.file, name):
            if data.dtype not in FORMATS:
                if own and (data.dtype.itemsize == 1 or not data.dtype.is_floating_point):
                    scales.require_fp8(data)
            elif len(data.shape) < 2 and not own:
                entries[name] = widened(data, dtype)
            elif not own and (shared := shared_scale_key(tensors, name)):
                entries.pop(shared, None)
                entries[name] = Parts(name, data, tensors[shared], None, dtype).weight(scales.TENSOR, "none")
            elif len(own) > 1 or len(inputs) > 1:
                raise ValueError(f"it has more than one scale of a kind: {', '.join(own + inputs)}")
            else:
                scale, input_scale = (entries.pop(keys[0], None) if keys else None for keys in (own, inputs))
                entries[name] = build(Parts(name, data, scale, input_scale, dtype))
    for match in filter(None, map(_CALIBRATION.fullmatch, tensors)):
        if match["kind"] == "amax" or f"{match['layer']}weight_scale" in tensors:
            del entries[match[0]]
    refuse_unclaimed(entries)
    if any(entry.recipe for entry in entries.values()):
        check_headers(raw)
    return entries


def refuse_other_schemes(tensors: dict[str, Entry]) -> None:
    for key, entry in tensors.items():
        if _NOT_FP8.search(key):
            message = f"this {dtype_name(entry.dtype)} tensor belongs to a scheme that is not plain fp8"
            raise CheckpointError(f"{message}, such as int8, int4 or fp4", entry.file, key)


def refuse_unclaimed(entries: dict[str, Entry]) -> None:
    weights = {name for name, entry in entries.items() if entry.recipe}
    for key, entry in entries.items():
        layer, dot, leaf = key.rpartition(".")
        if "scale" not in leaf or is_cache_scale(key):
            continue
        # Under whatever name, a scale beside an fp8 weight may be its own. A dense model is free to use most names.
        is_beside_fp8 = weights & {layer, f"{layer}{dot}weight", key.rpartition("_scale")[0]}
        if _ALWAYS_A_SCALE.search(key) or is_beside_fp8 or (weights and leaf in _INPUT_LEAVES):
            raise CheckpointError("this scale is unclaimed: no fp8 weight takes it", entry.file, key)


def only_linear(name: str, entry: Entry) -> str | None:
    """Says why a weight cannot be stored for readers that look for scales in Linear layers alone."""
    if entry.transposed:
        return "transposed experts" if len(entry.shape) == 3 else "a transposed weight"
    if entry.columns:
        return "a convolution"
    if len(entry.shape) != 2:
        return "stacked experts"
    if EMBEDDING.search(name):
        return "an embedding"
    return None if is_weight(name) else "a weight that is not a Linear layer's"
