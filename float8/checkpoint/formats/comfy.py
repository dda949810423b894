"""ComfyUI's single files: the legacy marker, the metadata header, and a `comfy_quant` tensor in each layer."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint, Writer
from float8.checkpoint.formats.scale_keys import beside, is_weight, only_linear, pair
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.formats.unmarked import plain_cast
from float8.checkpoint.layouts import in_comfyui_layout
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.kernels.gemm import mxfp8
from float8.metadata import CheckpointError, blame, check_size, dtype_name, expect, get, parse_json
from float8.recipe import FORMATS, Recipe, block_of
from float8.tensor import Float8Tensor

_HEADER, _PER_LAYER, _MARKER = "_quantization_metadata", "comfy_quant", "scaled_fp8"
_FULL_PRECISION = "full_precision_matrix_mult"
_WAS_DYNAMIC, _REFUSAL = "float8_dynamic_activations", "float8_refusal"  # this package's own
_CLIP_LAYER = re.compile(r"(^|\.)(text_model\.encoder\.layers|transformer\.resblocks)\.\d")
_USUAL_PREFIX = re.compile(r"^(model\.diffusion_model|model\.model|net|model)\.")
_CLIP = "a CLIP text encoder"
_NEEDS_MODEL = "Save the model itself or convert its folder, with diffusers installed, or quantize its original file"
# A state dict does not say which model it is. These keys show models that ComfyUI runs only under other names.
_UNKNOWN_TO_COMFY = (
    "condition_embedder.time_proj.weight",  # Wan
    "time_embed.emb.timestep_embedder.linear_1.weight",  # LTX-Video
    "context_embedder.token_refiner.refiner_blocks.0.attn.to_q.weight",  # HunyuanVideo
    "layers.0.attention.to_q.weight",  # Ideogram 4
)
# Keys by which ComfyUI knows a diffusers model. It then renames the weights, but not their scales.
_RENAMED_BY_COMFY = (
    ("joint_transformer_blocks.0.attn.add_k_proj.weight",),  # AuraFlow
    ("adaln_single.emb.timestep_embedder.linear_1.bias", "pos_embed.proj.bias"),  # PixArt
    ("noise_refiner.0.attention.norm_k.weight",),  # Z-Image
    ("x_embedder.weight", "transformer_blocks.0.attn.to_q.weight"),  # Flux
    ("pos_embed.proj.weight", "transformer_blocks.0.attn.add_q_proj.weight"),  # SD3
    ("conv_in.weight", "down_blocks.0.resnets.0.conv1.weight"),  # UNets
)
_FORMATS = {"mxfp8": torch.float8_e4m3fn} | {dtype_name(dtype): dtype for dtype in FORMATS}


def _detect(raw: RawCheckpoint) -> bool:
    has_header = any(_HEADER in metadata for metadata in raw.metadata.values())
    return has_header or any(_leaf(key) in (_PER_LAYER, _MARKER, "scale_weight") for key in raw.tensors)


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    tensors = dict(raw.tensors)
    raw.claimed_metadata.add(_HEADER)
    markers = {key.removesuffix(_MARKER): tensors.pop(key) for key in raw.tensors if _leaf(key) == _MARKER}
    settings = _settings_by_weight(raw, tensors)
    for name, conf in settings.items():
        with blame(tensors[name].file, name):
            tensors[name] = _typed(tensors[name], get(conf, "format", str))
            # Converters also note sizes, which the tensors show.
            check_settings(conf, "format", _FULL_PRECISION, _WAS_DYNAMIC, "orig_dtype", "orig_shape", "group_size")
    for key in [key for key in tensors if _leaf(key) in ("scale_weight", "scale_input")]:
        # The legacy loader gives every layer both scales, and 1 stands for none.
        weight = tensors.get(key.removesuffix(_leaf(key)) + "weight")
        is_optional = weight is not None and (_leaf(key) == "scale_input" or weight.dtype.itemsize > 1)
        if is_optional and math.prod(tensors[key].shape) == 1 and tensors[key].read().item() == 1:
            del tensors[key]

    def build(parts: scales.Parts) -> Entry:
        conf = settings.get(parts.name)
        marker = next((markers[p] for p in sorted(markers, reverse=True) if parts.name.startswith(p)), None)
        is_scaled = conf is not None or (marker is not None and is_weight(parts.name) and len(parts.data.shape) == 2)
        if parts.scale is None and not is_scaled:
            return plain_cast(raw, parts)
        if conf is None and (group := _musubi_group(parts)):
            scale = parts.required_scale()
            return parts._replace(scale=scales.reshaped(scale, scale.shape[:2])).weight((1, group), "none")
        if conf is None:
            conf = {_FULL_PRECISION: marker is not None and math.prod(marker.shape) == 2}
        activations = "auto" if parts.input_scale is None else "static"
        if get(conf, _FULL_PRECISION, bool, False) and not conf.get(_WAS_DYNAMIC):
            activations, parts = "none", parts._replace(input_scale=None)  # ComfyUI does not use it either
        if conf.get("format") != "mxfp8":
            return parts.weight(None, activations)
        scale = scales.unswizzled(parts.required_scale(), parts.data, scales.MX)
        return dataclasses.replace(parts._replace(scale=scale).weight(scales.MX, activations), padded_to=32)

    return pair(dataclasses.replace(raw, tensors=tensors), build)


def _musubi_group(parts: scales.Parts) -> int | None:
    """Returns the size of a group if the scales are shaped [rows, groups, 1], as musubi-tuner writes them."""
    match parts.data.shape, parts.required_scale().shape:
        case (rows, columns), (scale_rows, groups, 1) if rows == scale_rows and groups and not columns % groups:
            return columns // groups
    return None


def _settings_by_weight(raw: RawCheckpoint, tensors: dict[str, Entry]) -> dict[str, dict[str, Any]]:
    """Returns each weight's settings, and takes the tensors that held them out of `tensors`."""
    found: list[tuple[Any, str, Any]] = []
    for key in [key for key in tensors if _leaf(key) == _PER_LAYER]:
        entry = tensors.pop(key)
        with blame(entry.file, key):
            check_size(math.prod(entry.shape))
            if entry.dtype != torch.uint8:
                raise ValueError(f"it should be JSON in uint8, but is {dtype_name(entry.dtype)}")
            conf = parse_json(bytes(entry.read().flatten().tolist()))
            found.append((entry.file, key.removesuffix(_PER_LAYER) + "weight", conf))
    for file, metadata in raw.metadata.items():
        if _HEADER in metadata:
            with blame(file, _HEADER):
                header = parse_json(metadata[_HEADER])
                if (version := str(get(header, "format_version", object, "1.0"))).partition(".")[0] != "1":
                    raise ValueError(f"format_version {version} is newer than this release of float8 reads")
                check_settings(header, "format_version", "layers", _REFUSAL)
                layers = {} if _REFUSAL in header else get(header, "layers", dict)
            prefix = _prefix([f"{layer}.weight" for layer in layers], tensors)
            found += [(file, f"{prefix}{layer}.weight", conf) for layer, conf in layers.items()]

    settings = {}
    for file, name, conf in found:
        if name not in tensors:
            raise CheckpointError("the file has settings for this weight, but its data is missing", file, name)
        with blame(file, name):
            settings[name] = {"format": conf} if isinstance(conf, str) else expect(conf, dict, "its settings")
    return settings


def _prefix(names: list[str], tensors: dict[str, Entry]) -> str:
    """Finds what the keys have in front of the names that the header gives them."""
    prefixes = [key.removesuffix(names[0]) for key in tensors if names and f".{key}".endswith(f".{names[0]}")]
    fitting = [p for p in prefixes if all(p + n in tensors and tensors[p + n].dtype.itemsize == 1 for n in names)]
    return min(fitting, key=len, default="")


def _typed(data: Entry, format: str) -> Entry:
    if format not in _FORMATS:
        raise ValueError(f"its format is {format}, which is not fp8")
    dtype = _FORMATS[format]
    if data.dtype not in (dtype, torch.uint8):
        raise ValueError(f"its format is {format}, but its data is {dtype_name(data.dtype)}")
    return data.then(lambda tensor: tensor.view(dtype), dtype=dtype)


class Comfy(Writer):
    default_granularity = "tensor"
    can_shard = False
    readers = default_readers = ("comfyui",)

    @classmethod
    def arranged(cls, checkpoint: Checkpoint, model: Any, requantize: bool, is_checked: bool) -> Checkpoint:
        # Joined layers may have to be rounded again to share a scale, which only ComfyUI needs.
        return in_comfyui_layout(checkpoint, model, is_checked) if requantize or is_checked else checkpoint

    @functools.cached_property
    def _holds_mxfp8(self) -> bool:
        shapes = [e.shape for e in self.checkpoint.entries.values() if e.recipe and block_of(e.recipe) == scales.MX]
        return not any(size % 32 for shape in shapes for size in shape) and self.is_mxfp8

    def obstacle(self, name: str, entry: Entry) -> str | None:
        return only_linear(name, entry) or super().obstacle(name, entry)

    def nearest(self, recipe: Recipe) -> Recipe:
        dtype = torch.float8_e4m3fn if recipe.dtype == torch.float8_e4m3fnuz else recipe.dtype
        stays = block_of(recipe) == scales.MX and recipe.activations != "static" and self._holds_mxfp8
        return dataclasses.replace(
            recipe, granularity=scales.MX if stays else "tensor", dtype=dtype, activation_cap=None
        )

    def split(self, name: str, w: Float8Tensor) -> dict[str, Tensor]:
        is_mxfp8, activations = block_of(w.recipe) == scales.MX, w.recipe.activations
        conf: dict[str, Any] = {"format": "mxfp8" if is_mxfp8 else dtype_name(w.recipe.dtype)}
        if activations == "none":
            conf[_FULL_PRECISION] = True
        elif activations != "static" and not is_mxfp8:
            # ComfyUI has no dynamic scales. It would take a scale of 1, and clip activations at 448.
            conf |= {_FULL_PRECISION: True, _WAS_DYNAMIC: True}
        parts = {
            name: w.qdata,
            f"{name}_scale": mxfp8.swizzled(mxfp8.exponents(w.scale)) if is_mxfp8 else w.scale.reshape(()),
            beside(name, _PER_LAYER): torch.tensor(list(json.dumps(conf).encode()), dtype=torch.uint8, device="cpu"),
        }
        return parts if w.input_scale is None else parts | {beside(name, "input_scale"): w.input_scale}

    def objections(self, entries: dict[str, Entry], readers: Collection[str]) -> list[str]:
        if "comfyui" not in readers:
            return []
        if any(key.endswith(_UNKNOWN_TO_COMFY) for key in entries):
            return [f"ComfyUI does not know this model under diffusers' names. {_NEEDS_MODEL}"]
        if (model := _misread_model(entries)) is None:
            return []
        advice = "Give it this part in a dense file" if model == _CLIP else _NEEDS_MODEL
        return [f"ComfyUI drops the scales of {model}. {advice}"]

    def metadata(self, entries: dict[str, Entry], ties: dict[str, str]) -> dict[str, str]:
        """Gives a file that ComfyUI would misread a header without `layers`, which stops its loaders."""
        model = _misread_model(entries)
        return {} if model is None else {_HEADER: json.dumps({_REFUSAL: f"ComfyUI drops the scales of {model}"})}


def _misread_model(entries: dict[str, Entry]) -> str | None:
    """Names the kind of model, if ComfyUI would open it and then run fp8 data without its scales."""
    fp8 = [name for name, entry in entries.items() if entry.recipe]
    if any(_CLIP_LAYER.search(name) for name in fp8):
        return _CLIP
    bare = {_USUAL_PREFIX.sub("", name) for name in entries}
    is_renamed = any(bare.issuperset(keys) for keys in _RENAMED_BY_COMFY)
    return "a model under diffusers' names" if fp8 and is_renamed else None


FORMAT = Format("comfy", _read, _detect, Comfy)
