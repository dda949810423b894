"""torchao's tensor subclasses, pickled or flattened into safetensors. Kernel choices and weight bounds are dropped."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import torch

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import refuse_unclaimed
from float8.checkpoint.formats.scales import Parts
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.io import torch_file
from float8.checkpoint.io.pickles import StandIn
from float8.checkpoint.io.torch_file import TorchFile
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import DTYPES, CheckpointError, blame, expect, get, parse_json, sizes
from float8.recipe import WHOLE, Block, grid_shape

_CLASSES = {
    "dtypes.affine_quantized_tensor": ("AffineQuantizedTensor", "Float8AQTLayout", "Float8LayoutType"),
    "dtypes": ("AffineQuantizedTensor", "FbgemmFp8Tensor"),
    "dtypes.fbgemm_fp8_tensor": ("FbgemmFp8Tensor",),
    "dtypes.floatx.float8_layout": ("Float8AQTTensorImpl", "Float8Layout"),
    "float8.inference": ("Float8MMConfig",),
    "prototype.mx_formats.config": ("ScaleCalculationMode",),
    "prototype.mx_formats.mx_tensor": ("MXTensor", "QuantizeTensorToMXKwargs"),
    "quantization": ("Float8Tensor",),
    "quantization.granularity": ("PerTensor", "PerRow", "PerBlock", "PerGroup"),
    "quantization.linear_activation_quantized_tensor": ("LinearActivationQuantizedTensor",),
    "quantization.observer": ("PerTensor", "PerRow"),
    "quantization.quant_api": ("_input_activation_quant_func_fp8", "_input_quant_func_dyanmic_fp8"),
    "quantization.quant_primitives": ("ZeroPointDomain",),
    "quantization.quantize_.common.kernel_preference": ("KernelPreference",),
    "quantization.quantize_.workflows.float8.float8_tensor": ("Float8Tensor", "QuantizeTensorToFloat8Kwargs"),
    "quantization.weight_tensor_linear_activation_quantization": (
        "WeightTensorWithLinearActivationQuantizationMetadata",
    ),
}
_GLOBALS = {f"torchao.{module}.{name}" for module, names in _CLASSES.items() for name in names} | {"functools.partial"}
# Of today's classes. `_is_param` and `_is_hf_initialized` are marks of torch and of transformers.
_ATTRIBUTES = ("qdata", "scale", "block_size", "act_quant_kwargs", "is_swizzled_scales", "dtype", "orig_dtype")
_ATTRIBUTES_TO_DROP = ("elem_dtype", "_is_param", "_is_hf_initialized")
_INPUT_OPTIONS = ("float8_dtype", "elem_dtype", "granularity", "block_size", "is_swizzled_scales")

Tensors = Callable[[str], Entry]  # a subclass's inner tensors, by attribute


def _unpickle(name: str, value: StandIn, file: TorchFile) -> Entry:
    kind, dtype, shape, state = _subclass_parts(value)
    activations, input_scale = "none", None
    if kind in ("LinearActivationQuantizedTensor", "WeightTensorWithLinearActivationQuantizationMetadata"):
        is_static = kind.startswith("WeightTensor")
        activations, input_scale = ("static", file.tensor(state.get("scale"))) if is_static else ("auto", None)
        _refuse_other_tensors(state, "scale" if is_static else "", "original_weight_tensor")
        kind, _, _, state = _subclass_parts(state.get("original_weight_tensor"))

    if kind == "AffineQuantizedTensor":
        _, _, _, inner = _subclass_parts(state.get("tensor_impl", state.get("layout_tensor")))
        _refuse_other_tensors(inner, "float8_data", "scale")
        if get(inner, "transposed", bool, False):
            raise ValueError("it was saved as a transposed view, for which torchao's scales are ambiguous")
        data, scale = file.tensor(inner.get("float8_data")), file.tensor(inner.get("scale"))
        entry = _weight(Parts(name, data, scale, input_scale, dtype), _block(state, data), activations)
    elif activations != "none":
        raise ValueError(f"a {kind} with quantized activations is not an fp8 weight that is read")
    else:
        _refuse_other_tensors(state, "qdata", "float8_data", "scale", "activation_scale_ub")
        entry = _subclass(name, kind, dtype, state, lambda attribute: file.tensor(state.get(attribute)))
    if entry.shape != shape:
        raise ValueError(f"it has shape {list(shape)}, but its data has {list(entry.shape)}")
    return entry


def _subclass_parts(value: Any) -> tuple[str, torch.dtype, tuple[int, ...], dict[str, Any]]:
    """Returns the class name, dtype, shape and attributes of a pickled wrapper subclass."""
    match torch_file.unwrapped(value):
        case StandIn(args=(_, StandIn() as cls, (_, torch.dtype() as dtype, shape, *_), dict(attributes))):
            return cls.class_name, dtype, sizes(shape, "a tensor's shape", least=0), attributes
    raise ValueError(f"expected a tensor subclass, not {reprlib.repr(value)}")


def _refuse_other_tensors(state: dict[str, Any], *known: str) -> None:
    for attribute, value in state.items():
        if attribute not in known and torch_file.is_tensor(torch_file.unwrapped(value)):
            raise ValueError(f"its tensor {attribute!r} is unclaimed: plain fp8 has no use for it")


def _subclass(name: str, kind: str, dtype: torch.dtype, state: dict[str, Any], tensors: Tensors) -> Entry:
    if kind == "FbgemmFp8Tensor":
        cap = None
        if state.get("activation_scale_ub") is not None:
            if math.prod((bound := tensors("activation_scale_ub")).shape) != 1:
                raise ValueError("its activation_scale_ub is not one number")
            cap = bound.read().item()
        data = tensors("float8_data")
        scale = scales.reshaped(tensors("scale"), data.shape[:-1])
        return Parts(name, data, scale, None, dtype).weight(scales.ROW, "auto", cap)
    if kind not in ("Float8Tensor", "MXTensor"):
        raise ValueError(f"torchao's {kind} is not an fp8 weight")
    data, scale = tensors("qdata"), tensors("scale")
    inputs = get(state, "act_quant_kwargs", StandIn, None)
    activations, options = ("none", {}) if inputs is None else ("auto", inputs.state or {})
    check_settings(state, *_ATTRIBUTES, *_ATTRIBUTES_TO_DROP)
    check_settings(options, *_INPUT_OPTIONS)
    if kind == "Float8Tensor":
        granularity = get(options, "granularity", object, None)
        block = _block(state, data, isinstance(granularity, StandIn) and granularity.class_name == "PerBlock")
        cap = get(options, "hp_value_ub", int | float, None)
        return _weight(Parts(name, data, scale, None, dtype), block, activations, cap)
    scales.require_fp8(data)
    block = sizes([1, state.get("block_size")], "the block")
    if get(state, "is_swizzled_scales", bool, False):
        scale = scales.unswizzled(scale, data, block)
    elif len(scale.shape) == 1:
        scale = scales.reshaped(scale, grid_shape(data.shape, block))
    return Parts(name, data, scale, None, dtype).weight(block, activations)


def _block(state: dict[str, Any], data: Entry, is_blockwise: bool = False) -> Block:
    scales.require_fp8(data)
    block = sizes(state.get("block_size"), "block_size", len(data.shape))
    if len(block) > 2 and block == data.shape:
        return scales.TENSOR
    rows, columns = data.shape[-2:]
    named = {(rows, 1): (WHOLE, 1), (rows, columns): scales.TENSOR, (1, columns): scales.ROW}
    return block[-2:] if is_blockwise else named.get(block[-2:], block[-2:])


def _weight(parts: Parts, block: Block, activations: str, cap: float | None = None) -> Entry:
    if block != (WHOLE, 1):
        return parts.weight(block, activations, cap)
    # A scale for each column, which is an output of [..., in, out].
    parts = parts._replace(data=scales.flipped(parts.data), scale=scales.flipped(parts.required_scale()))
    return parts.weight(scales.ROW, activations, cap, transposed=True)


def _detect(raw: RawCheckpoint) -> bool:
    return any("tensor_names" in metadata for metadata in raw.metadata.values())


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    """Reads subclasses that were flattened into safetensors."""
    entries, dtype = dict(raw.tensors), raw.dense_dtype()
    described: dict[str, tuple[Any, str | None]] = {}
    for file, metadata in raw.distinct_metadata():
        with blame(file, "tensor_names"):
            for name in expect(parse_json(metadata.get("tensor_names", "[]")), list, "it"):
                described[name] = file, metadata.get(expect(name, str, "a name"))
    raw.claimed_metadata |= {"tensor_names", *described}
    for name, (file, text) in described.items():
        with blame(file, name):
            _unflatten(name, parse_json(expect(text, str, "its metadata")), entries, dtype)
    for key, entry in entries.items():
        if key not in described and (entry.dtype.itemsize == 1 or ":" in key):
            raise CheckpointError("this tensor is unclaimed: the metadata does not describe it", entry.file, key)
    refuse_unclaimed(entries)
    return entries


def _unflatten(name: str, description: Any, entries: dict[str, Entry], dtype: torch.dtype) -> None:
    layer, dot, leaf = name.rpartition(".")

    def take(attribute: str) -> Entry:
        for key in (f"{name}:{attribute}", f"{layer}{dot}_{leaf}_{attribute}"):
            if key in entries:
                return entries.pop(key)
        raise ValueError(f"its {attribute.lstrip('_')} is missing")

    if (kind := get(description, "_type", str)) == "Tensor":
        if f"{name}:_data" in entries:  # transformers also lists tied weights that it leaves out
            entries[name] = take("_data")
        return
    for attribute in get(description, "_tensor_data_names", list, []):
        if attribute not in ("qdata", "scale") and kind in ("Float8Tensor", "MXTensor"):
            raise ValueError(f"its tensor {attribute!r} is unclaimed: plain fp8 has no use for it")
    check_settings(description, "_type", "_data", "_tensor_data_names")
    state = _decoded(get(description, "_data", dict))
    if stated := state.get("dtype") or state.get("orig_dtype"):
        dtype = expect(stated, torch.dtype, "its dtype")
    entries[name] = _subclass(name, kind, dtype, state, take)


def _decoded(fields: dict[str, Any]) -> dict[str, Any]:
    """Gives the JSON's objects the form that pickled ones have."""

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        kind, data = get(value, "_type", str), value.get("_data")
        if kind == "torch.dtype":
            return DTYPES.get(str(data), value)
        return StandIn(kind, state=_decoded(data) if isinstance(data, dict) else None)

    return {name: decode(value) for name, value in fields.items()}


FORMAT = Format(
    "torchao", _read, _detect, pickle_function=torch_file.SUBCLASS, pickle_globals=_GLOBALS, unpickle=_unpickle
)
