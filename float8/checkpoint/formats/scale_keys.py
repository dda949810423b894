"""The tensors of a checkpoint as its files hold them, and the pairing of weights with scales by their keys."""

import collections
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from float8.checkpoint.formats import scales
from float8.checkpoint.lazy_tensors import Entry
from float8.model.metadata import DTYPES, CheckpointError, blame, dtype_name
from float8.recipe import DENSE_DTYPES, FORMATS

# Beside `L.weight`, after `L.`; and after the whole name of any parameter.
_SCALE_LEAVES, _SCALE_ENDINGS = ("scale_weight", "qscale_weight", "scale"), ("_scale", "_scale_inv", "_weight_scale")
_INPUT_LEAVES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
_INPUT_ENDINGS = ("_input_scale", "_activation_scale")
_ALWAYS_A_SCALE = re.compile(r"(^|\.)(_?weight_scale(_inv)?|scale_weight|qscale_weight)$|\.weight:scale$")
_NOT_FP8 = re.compile(
    r"(^|\.)(weight_(packed|zero_point|g_idx|scale_2|global_scale)|qweight|qzeros|pre_quant_scale|weight\.absmax|SCB)$"
)
_FOR_THE_CACHE = re.compile(r"(^|\.)(k|v|q|kv|prob|output)_scale$")


@dataclass
class Stored:
    tensors: dict[str, Entry] = field(default_factory=dict)
    metadata: dict[Path, dict[str, str]] = field(default_factory=dict)  # of each safetensors file
    config: dict[str, Any] | None = None
    quantization: dict[str, Any] = field(default_factory=dict)  # wherever the config has it
    config_file: Path | str = "config.json"

    def dense_dtype(self) -> torch.dtype:
        """What fp8 weights stand for, in formats that do not record it: the config's dtype, or the other tensors'."""
        for section in (self.config, (self.config or {}).get("text_config")):
            for key in ("dtype", "torch_dtype"):
                if isinstance(section, dict) and DTYPES.get(str(section.get(key))) in DENSE_DTYPES:
                    return DTYPES[section[key]]
        dense = {key: entry for key, entry in self.tensors.items() if entry.dtype in DENSE_DTYPES}
        biases = [e for key, e in self.tensors.items() if key in dense and self._is_fp8(key[:-4] + "weight")]
        others = [entry for key, entry in dense.items() if "scale" not in key.rpartition(".")[2]]
        counts = collections.Counter(entry.dtype for entry in biases or others)
        return counts.most_common(1)[0][0] if counts else torch.bfloat16

    def _is_fp8(self, key: str) -> bool:
        return key in self.tensors and self.tensors[key].dtype in FORMATS


class Parts(NamedTuple):
    name: str
    data: Entry
    scale: Entry | None
    input_scale: Entry | None
    dtype: torch.dtype

    @property
    def layer(self) -> str:
        return layer_of(self.name)

    def required_scale(self) -> Entry:
        if self.scale is None:
            raise ValueError("it is fp8, but its scale is missing")
        return self.scale

    def weight(self, block: Any, activations: str, cap: float | None = None) -> Entry:
        """A block of None is told from the scale's shape, where it can be."""
        scale = self.required_scale()
        recipe = scales.recipe_for(self.data, block or scales.evident_block(self.data, scale), activations, cap)
        return scales.weight_or_filters(self.name, self.data, scale, recipe, self.dtype, self.input_scale)

    def plain_cast(self) -> Entry:
        """Weights stay fp8. Any dense dtype holds the other tensors exactly."""
        ndim = len(self.data.shape)
        if self.input_scale is None and not (ndim == 2 or is_weight(self.name) or "expert" in self.name):
            return widened(self.data, self.dtype)
        if ndim == 3 and "expert" not in self.name:
            recipe = scales.recipe_for(self.data, scales.TENSOR, "none")
            return scales.filters(self.name, self.data, scales.ones(self.data), recipe, self.dtype, self.input_scale)
        mode = "none" if self.input_scale is None else "static"
        return self._replace(scale=scales.ones(self.data)).weight(scales.TENSOR, mode)


def layer_of(name: str) -> str:
    return "" if name == "weight" else name.removesuffix(".weight")


def beside(name: str, leaf: str) -> str:
    """The key of something else in the layer of the weight `name`."""
    return name.removesuffix("weight") + leaf


def is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def is_cache_scale(name: str) -> bool:
    return bool(_FOR_THE_CACHE.search(name))


def widened(data: Entry, dtype: torch.dtype) -> Entry:
    return data.then(lambda tensor: tensor.to(dtype), dtype=dtype)


def scale_keys(tensors: dict[str, Entry], name: str) -> tuple[list[str], list[str]]:
    """The keys of a tensor's scales, and of its input scales."""

    def present(leaves: tuple[str, ...], endings: tuple[str, ...]) -> list[str]:
        keys = [name + ending for ending in endings] + [beside(name, leaf) for leaf in leaves if is_weight(name)]
        return [key for key in keys if key in tensors and tensors[key].dtype not in FORMATS]

    leaves = (
        _SCALE_LEAVES if tensors[name].dtype.itemsize == 1 else _SCALE_LEAVES[:-1]
    )  # dense layers may own a "scale"
    return present(leaves, _SCALE_ENDINGS), present(_INPUT_LEAVES, _INPUT_ENDINGS)


def pair(stored: Stored, build: Callable[[Parts], Entry]) -> dict[str, Entry]:
    """Hands each fp8 matrix with its scales to `build`. A scale that is left over is an error."""
    tensors, dtype = stored.tensors, stored.dense_dtype()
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
            elif len(own) > 1 or len(inputs) > 1:
                raise ValueError(f"it has more than one scale of a kind: {', '.join(own + inputs)}")
            else:
                scale, input_scale = (entries.pop(keys[0], None) if keys else None for keys in (own, inputs))
                entries[name] = build(Parts(name, data, scale, input_scale, dtype))
    refuse_unclaimed(entries)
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
