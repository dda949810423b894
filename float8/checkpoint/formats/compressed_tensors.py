"""compressed-tensors, which llm-compressor writes and vLLM serves."""

import collections
import re
from typing import Any, NamedTuple

from torch import Tensor

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import beside, layer_of, pair
from float8.checkpoint.formats.scales import Scheme, scheme_of
from float8.checkpoint.formats.serving import ServingWriter
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import blame, expect, get, regex, sizes
from float8.recipe import WHOLE, Block, Recipe
from float8.tensor import Float8Tensor

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
# An `actorder` that reorders the stored columns comes with a weight_g_idx, which is refused.
_ARGUMENTS = (*_FP8, "strategy", "group_size", "block_structure", "dynamic", "actorder")
_PLAIN_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense")


class _Group(NamedTuple):
    name: str
    targets: list[str]
    fields: dict[str, Any]


def _detect(raw: RawCheckpoint) -> bool:
    fields = raw.config.quantization
    is_implied = "config_groups" in fields and "quant_algo" not in fields
    return raw.config.method == "compressed-tensors" or (raw.config.method is None and is_implied)


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    config = raw.config.quantization
    with blame(raw.config.file):
        # Early releases left the status at "frozen" in files whose data is fp8. `pair` refuses dense data with scales.
        if (status := get(config, "quantization_status", str, "compressed")) not in ("compressed", "frozen"):
            raise ValueError(f"quantization_status is {status!r}, so the weights are not stored in fp8")
        if (sparsity := get(config, "sparsity_config", dict, {})) and sparsity.get("format") != "dense":
            raise ValueError("it has a sparsity_config, so it is not plain fp8")
        _refuse_unfolded_transforms(get(config, "transform_config", dict, {}))
        check_settings(config, "quantization_status", "sparsity_config", "transform_config", "config_groups", "format")
        groups = [
            _Group(
                name,
                [expect(target, str, "a target") for target in get(fields, "targets", list)],
                fields | {"format": fields.get("format") or config.get("format")},
            )
            for name, fields in get(config, "config_groups", dict, {}).items()
        ]
        targets = _Targets(groups)

    def build(parts: scales.Parts) -> Entry:
        scale = parts.required_scale()
        with blame(raw.config.file, parts.name):
            schemes = list(dict.fromkeys(map(_scheme, targets.groups_of(layer_of(parts.name)))))
            if len(schemes) > 1:  # they target classes, which a checkpoint does not name
                fitting = [scheme for scheme in schemes if scales.fits(parts.data.shape, scale.shape, scheme.block)]
                schemes = [each for each in fitting if (each.activations == "static") == bool(parts.input_scale)]
            if len(schemes) != 1:
                raise ValueError("no single one of the config_groups is for it, so its block size cannot be known")
        return parts.weight(schemes[0].block, schemes[0].activations)

    return pair(raw, build)


def _refuse_unfolded_transforms(config: dict[str, Any]) -> None:
    """Refuses transforms that run with the model. Those of a weight were applied before it was stored."""
    check_settings(config, "config_groups")
    for name, transform in expect(config.get("config_groups") or {}, dict, "the groups of transform_config").items():
        check_settings(transform, "type", "apply", "randomize", "head_dim", "precision")
        for use in get(transform, "apply", list, []):
            check_settings(use, "targets", "ignore", "location", "inverse")
            if (location := get(use, "location", str)) not in ("weight_input", "weight_output"):
                raise ValueError(f"its transform_config applies {name} at {location!r}, while the model runs")


class _Targets:
    """Finds a layer's groups. Its name outranks a pattern, which outranks a class."""

    def __init__(self, groups: list[_Group]) -> None:
        self.only = groups if len(groups) == 1 else None
        self.by_name = {target: group for group in reversed(groups) for target in group.targets}
        patterns = {target[3:]: group for group in groups for target in group.targets if target.startswith("re:")}
        self.by_pattern = {regex(each, f"the target re:{each}"): patterns[each] for each in sorted(patterns)}
        linear = [group for group in groups if "Linear" in group.targets]
        classes = [group for group in groups if any(re.fullmatch(r"[A-Z]\w*", each) for each in group.targets)]
        self.by_class = linear or classes

    def groups_of(self, layer: str) -> list[_Group]:
        if self.only or layer in self.by_name:
            return self.only or [self.by_name[layer]]
        return next(([group] for each, group in self.by_pattern.items() if each.match(layer)), self.by_class)


def _scheme(group: _Group) -> Scheme:
    weights, inputs = get(group.fields, "weights", dict), get(group.fields, "input_activations", dict, None)
    for what, fields in (("weights", weights), ("activations", inputs)):
        if fields is not None and any(fields.get(key) not in (value, None) for key, value in _FP8.items()):
            kind = f"{fields.get('type')}{fields.get('num_bits')}"
            raise ValueError(f"{group.name} has {kind} {what} that are not symmetric fp8")
        check_settings(fields or {}, *_ARGUMENTS)
    check_settings(group.fields, "targets", "weights", "input_activations", "format")
    if group.fields["format"] not in (None, *_PLAIN_FORMATS):
        raise ValueError(f"{group.name} has the format {group.fields['format']!r}, which is not plain fp8")
    activations = "none" if inputs is None else "auto" if inputs.get("dynamic") else "static"
    size = get(weights, "group_size", int, None)
    strategy = get(weights, "strategy", str, "tensor" if size is None else "channel" if size == -1 else "group")
    if strategy == "block":
        structure = weights.get("block_structure")
        if isinstance(structure, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", structure):
            structure = [int(size) for size in structure.split("x")]
        if structure is None:
            raise ValueError(f"{group.name} has no block_structure, so the block size cannot be known")
        return Scheme(sizes(structure, "block_structure", 2), activations)
    if strategy == "group":
        return Scheme(sizes([1, size], "the block of group_size"), activations)
    if strategy not in ("tensor", "channel"):
        raise ValueError(f"{group.name} has the strategy {strategy!r}, which is not plain fp8")
    return Scheme(scales.TENSOR if strategy == "tensor" else scales.ROW, activations)


class CompressedTensors(ServingWriter):
    has_config_groups = True
    unstacked_by_transformers = ("llama4", "llama4_text")

    def nearest(self, recipe: Recipe) -> Recipe:
        return scales.as_e4m3(recipe)

    def split(self, name: str, w: Float8Tensor) -> dict[str, Tensor]:
        scale = w.scale.reshape(1) if w.recipe.granularity == "tensor" else self.stored_scale(w)
        parts = {name: w.qdata, f"{name}_scale": scale}
        return parts if w.input_scale is None else parts | {beside(name, "input_scale"): w.input_scale.reshape(1)}

    def quantization_config(self, entries: dict[str, Entry]) -> dict[str, Any]:
        layers: dict[Scheme, list[str]] = collections.defaultdict(list)
        for name, entry in entries.items():
            if scheme := scheme_of(entry):
                layers[scheme] += self.names_of(name)
        commonest = max(layers, key=lambda scheme: len(layers[scheme]))
        # A head is no Linear layer to vLLM.
        layers[commonest] = ["Linear", *(name for name in layers[commonest] if name.endswith("lm_head"))]
        groups = [_group(*scheme, list(dict.fromkeys(names)), self.is_mxfp8) for scheme, names in layers.items()]
        dense = self.dense_layers(entries)
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            **({"dequantize": True} if self.may_be_dequantized() else {}),
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": dense + [_each_expert(name) for name in dense if name.endswith(".experts")],
            "kv_cache_scheme": self._cache_scheme(entries),
        }

    def may_be_dequantized(self) -> bool:
        """Tells whether the config has to ask for that.

        Otherwise scales are applied when the whole model is first called, which `generate` or `encode` may skip.
        """
        config, folder = self.checkpoint.config or {}, self.checkpoint.folder
        is_backbone = any(str(name).endswith("Model") for name in config.get("architectures") or ())
        return config.get("is_encoder_decoder") or is_backbone or bool(folder and (folder / "modules.json").is_file())

    def _cache_scheme(self, entries: dict[str, Entry]) -> dict[str, Any] | None:
        """Returns the source's scheme for the cache. Formats that have no place for one leave only its scales."""
        stated = self.checkpoint.quantization.get("kv_cache_scheme")
        stated = stated if isinstance(stated, dict) else None
        shapes = {entry.shape for name, entry in entries.items() if name.endswith(("attn.k_scale", "attn.v_scale"))}
        return stated or (_FP8 | {"strategy": "tensor", "dynamic": False} if shapes == {(1,)} else None)


def _each_expert(name: str) -> str:
    """Returns a pattern for the layers inside `name`. Its start is open, since servers rename only plain names."""
    return "re:(.*\\.)?" + re.escape(re.sub(r"^.*?\.(?=\w+\.\d+\.)", "", name)) + "\\..*"


def _group(block: Block, activations: str, targets: list[str], is_mxfp8: bool) -> dict[str, Any]:
    weights: dict[str, Any] = {"strategy": "tensor" if block == scales.TENSOR else "channel"}
    inputs: dict[str, Any] = {"strategy": "token", "dynamic": True}
    if block[1] != WHOLE:
        inputs = {"strategy": "group", "group_size": block[1], "dynamic": True}
        weights = {"strategy": "group", "group_size": block[1]}
        if block[0] > 1:
            weights = {"strategy": "block", "block_structure": list(block)}
    format = "naive-quantized" if activations == "none" else "float-quantized"
    if is_mxfp8 and block == scales.MX:
        format, exponents = "mxfp8-quantized", {"scale_dtype": "torch.uint8"}
        weights, inputs = weights | exponents, inputs | exponents
    if activations == "static":
        inputs = {"strategy": "tensor", "dynamic": False}
    return {
        "format": format,
        "targets": targets,
        "weights": _FP8 | weights | {"dynamic": False},
        "input_activations": None if activations == "none" else _FP8 | inputs,
        "output_activations": None,
    }


FORMAT = Format("compressed-tensors", _read, _detect, CompressedTensors)
