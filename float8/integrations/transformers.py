"""Defines transformers' quantizer for `quant_method: "float8"`. Importing this registers it."""

import collections
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import __version__

from float8._compat._torch import local_part, own_children, own_parameters
from float8._compat._transformers import OLDEST_TRANSFORMERS, has_transformers

if not has_transformers(OLDEST_TRANSFORMERS):
    raise ImportError(
        f"float8 needs transformers {OLDEST_TRANSFORMERS} or later for this, not {__version__}. "
        "Upgrade it, or use float8.quantize_, float8.save and float8.load_"
    )

from transformers import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from float8._compat import _transformers as internals
from float8.checkpoint import Checkpoint, Entry, open_checkpoint
from float8.checkpoint.folder.config import GUARD, set_guard
from float8.checkpoint.formats.native import Native
from float8.checkpoint.intended_readers import refuse_wrappers
from float8.checkpoint.lazy_tensors import stored_the_other_way
from float8.integrations.completeness import check_complete
from float8.integrations.config import Float8Config
from float8.integrations.experts import update_implementations
from float8.metadata import CheckpointError
from float8.model.conversion import dequantize_, quantize_weight
from float8.model.selection import Owner, is_transposed, select_weights
from float8.model.set_loras_state import refuse_set_loras
from float8.model.training import check_trainable
from float8.recipe import Recipe
from float8.tensor import Float8Tensor
from float8.tensor.base import UNCUT, wrap
from float8.tensor.dense_view import DenseView

_CHECKS_SHAPES = "5.23"  # earlier releases check none once there is a quantizer


class _Stored(NamedTuple):
    """Holds the little that the quantizer needs to know of a checkpoint, since transformers makes deep copies of it."""

    fp8_keys: list[str]
    records_transposition: bool
    config: dict[str, Any]
    folder: Path | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_Stored":
        keys = [key for key, entry in checkpoint.entries.items() if entry.recipe]
        return cls(keys, checkpoint.records_transposition, checkpoint.config or {}, checkpoint.folder)


register_quantization_config("float8")(Float8Config)


def config_of_stored(checkpoint: Checkpoint) -> Float8Config:
    """Returns the config with which transformers loads a state dict that already holds Float8Tensors."""
    config = Float8Config()
    config._stored = _Stored.of(checkpoint)
    return config


class _Conversion(ConversionOps):
    def __init__(self, function: Callable[..., dict]) -> None:
        self.function = function

    def convert(self, input_dict: dict, *args: Any, **context: Any) -> dict:  # type: ignore[override]
        return self.function(input_dict, **context)


@register_quantizer("float8")
class Float8Quantizer(HfQuantizer):
    quantization_config: Float8Config
    is_compileable = True
    # The children of the model that it serves. To refer to the model itself would keep it alive in a cycle.
    children: Mapping[str, nn.Module | None] = MappingProxyType({})

    def __init__(self, quantization_config: Float8Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.is_stored = self.pre_quantized
        self.stored: _Stored | None = quantization_config._stored
        self.missing: set[str] = set()  # of the model's tensors
        self.fp8_names: set[str] = set()  # of the model's parameters that will be fp8
        self.recipes: dict[str, Recipe] = {}  # of those, if they are quantized as they are read
        self.source_folder: Path | None = None  # where `save` finds the tokenizer. transformers records only a name
        self.device_map: Any = None
        self.on_disk: dict[str, Any] = {}
        self.model: Any = None
        self.state: dict[str, Tensor] = {}  # the model's, while it is empty
        self.converters: list = []
        # Of a native checkpoint that transformers reads itself, as bare fp8 data:
        self.entries: dict[str, Entry] = {}
        self.scales: dict[str, Tensor] = {}
        self.sources: dict[tuple[str, str | None], list[str]] = collections.defaultdict(list)

    @property
    def is_trainable(self) -> bool:
        """`Trainer` asks this of each model that it is given. Its own error for a no would name no way out."""
        check_trainable(self.children)
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self.device_map = device_map

    def update_attn_implementation(self, config: Any) -> Any:
        set_guard(vars(config), None)
        return config

    update_tp_plan = update_attn_implementation  # 5.17 shows the config only to this one

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        config = self.quantization_config
        model.is_quantized = False  # or transformers would refuse to cast it, and to train only its head
        self.model, self.state = model, model.state_dict()
        self.missing = set(self.state)
        self.source_folder = Path(checkpoint_files[0]).parent if checkpoint_files else None
        if not hasattr(HfQuantizer, "get_new_dtype"):
            # Before 5.21, only a weight that is yet to be quantized reaches a quantizer. fp8 data then arrives cast to
            # the model's dtype, which holds each value exactly.
            self.pre_quantized = False
        if not self.is_stored:
            ties = model.all_tied_weights_keys  # it ties them only after loading
            weights = select_weights(
                model, config.recipe, config.filter_fn, config.convolutions, config.overrides, ties
            )
            self.recipes = {owner.name: each.recipe for each in weights if not each.skipped for owner in each.owners}
            self.fp8_names = set(self.recipes)
        elif checkpoint_files:
            self._read_scales(checkpoint_files)
            ignored = getattr(model, internals.IGNORED_KEYS) or ()
            setattr(model, internals.IGNORED_KEYS, {*ignored, *(["_scale$"] if self.scales else [])})

    def _read_scales(self, files: list[str]) -> None:
        checkpoint = open_checkpoint(files[0])
        self.stored = _Stored.of(checkpoint)
        self.entries = {key: entry for key, entry in checkpoint.entries.items() if key not in checkpoint.ties}
        if checkpoint.format not in ("native", "dense"):
            raise ValueError(f"this checkpoint's format is {checkpoint.format}; open it with float8.from_pretrained")
        for file in files if checkpoint.format == "native" else ():
            with safetensors.safe_open(file, "pt", backend="pread") as opened:
                self.scales |= {key: opened.get_tensor(key) for key in opened.keys() - self.entries.keys()}
        if invalid := [key for key, scale in self.scales.items() if not (scale.isfinite() & (scale >= 0)).all()]:
            raise CheckpointError("it holds a scale that is negative or not finite", self.source_folder, invalid[0])

    def update_weight_conversions(self, weight_conversions: list, model: Any = None) -> list:
        """Notes which parameter each key is going to, and in what order."""
        self.converters = [each for each in weight_conversions if isinstance(each, WeightConverter)]
        keys = self.entries or (self.stored.fp8_keys if self.stored else ())
        for key, destination in internals.destinations(keys, self.model, weight_conversions).items():
            self.sources[destination.parameter, destination.pattern].append(key)
            if key not in self.entries or self.entries[key].recipe:
                self.fp8_names.add(destination.parameter)
        if not self.pre_quantized:  # or get_new_dtype does this
            for converter in self.converters:
                self._join_first(converter, None)
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return not self.pre_quantized and param_name in self.fp8_names

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 + 4 / min(param[0].numel(), 128) if param_name in self.fp8_names else param.element_size()

    def get_quantize_ops(self, dtype: torch.dtype | None = None) -> _Conversion:
        return _Conversion(functools.partial(self._finish, dtype=dtype))

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        """transformers calls this for each tensor of a quantized checkpoint, with the conversion that will take it."""
        converter.quantization_operation = self.get_quantize_ops(dtype)
        if isinstance(converter, WeightConverter):
            self._join_first(converter, dtype)
        is_bare = hasattr(param, "get_dtype") and param.get_dtype().startswith("F8")
        return None if is_bare else super().get_new_dtype(converter, param, dtype)

    def _join_first(self, converter: Any, dtype: torch.dtype | None) -> None:
        """Makes the converter join data with its scales before it stacks or splits them."""

        def join(tensors: dict, full_layer_name: str, **context: Any) -> dict:
            return {pattern: self._join(full_layer_name, pattern, values, dtype) for pattern, values in tensors.items()}

        if self.entries and not isinstance(converter.operations[0], _Conversion):
            converter.operations = [_Conversion(join), *converter.operations]

    def _join(self, name: str, pattern: str | None, values: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
        if not (self.entries and name in self.fp8_names and (keys := self.sources.get((name, pattern)))):
            return values
        return [self._joined(key, data, dtype or data.dtype) for key, data in zip(keys, values, strict=True)]

    def _joined(self, key: str, data: Tensor, dtype: torch.dtype) -> Tensor:
        entry = self.entries[key]
        if entry.recipe is None:
            return data.to(dtype)
        if data.numel() != torch.Size(entry.shape).numel():
            raise ValueError("transformers has sharded the fp8 data without its scales; use float8.from_pretrained")
        data, scale = data.to(entry.recipe.dtype), self.scales[f"{key}_scale"].to(data.device)
        if (input_scale := self.scales.get(f"{key}_input_scale")) is not None:
            input_scale = input_scale.to(data.device)
        return Float8Tensor(data, scale, entry.recipe, dtype, input_scale)._with(transposed=entry.transposed)

    def _finish(self, tensors: dict, model: Any, dtype: Any, missing_keys: Any = None, **context: Any) -> dict:
        """Makes a parameter of what transformers has renamed, stacked or split from the checkpoint."""
        results, self.missing = {}, missing_keys  # which transformers keeps up to date
        for name, value in tensors.items():
            value = self._join(name, None, value if isinstance(value, list) else [value], dtype)[0]
            module_name, _, attribute = name.rpartition(".")
            owner = Owner(model.get_submodule(module_name), module_name, attribute)
            if not self.is_stored and name in self.fp8_names:
                value = self._quantized(owner, value)
            if not isinstance(value, Float8Tensor):
                results[name] = value.dequantize() if isinstance(value, DenseView) else value
                continue
            # A slice of a fused weight needs scales of its own, or training it would rescale the other slices.
            w: Any = value if value._layout.window == UNCUT else value.clone()
            is_unknown = self.stored is not None and not self.stored.records_transposition
            if is_unknown and not w._layout.columns and is_transposed(owner) != w._layout.transposed:
                w = stored_the_other_way(w)
            if internals.is_on_disk(self.device_map, name):
                # transformers stores the bytes in its offload folder, and the scales stay here.
                results[f"{name}.codes"] = w._qdata.view(torch.uint8).contiguous()
                self.on_disk[name] = (w._scale, w._input_scale, w._layout)
                own_parameters(owner.module)[attribute] = placeholder = nn.Parameter(w.to("meta"), requires_grad=False)
                setattr(placeholder, internals.IS_INITIALIZED, True)
                missing_keys.discard(name)
            else:
                results[name] = nn.Parameter(w, requires_grad=False)
        return results

    def _quantized(self, owner: Owner, value: Tensor) -> Tensor:
        if value.shape != local_part(owner.parameter).shape:
            self.fp8_names.discard(owner.name)  # transformers checks only the shapes of what it takes for dense
            return value
        return quantize_weight(owner, value, self.recipes[owner.name])

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self.stored is not None:
            unused = self.fp8_names - self.state.keys()
            check_complete(model, self.missing, unused, self.stored.config, self.stored.folder)
        if not has_transformers(_CHECKS_SHAPES):
            self._check_shapes(model)
        for converter in self.converters:  # transformers keeps them, to save the model and to load its adapters
            converter.operations = [each for each in converter.operations if not isinstance(each, _Conversion)]
        for name, (scale, input_scale, layout) in self.on_disk.items():
            store = internals.offload_store(model)
            (codes,) = safetensors.torch.load_file(store.index[f"{name}.codes"]["safetensors_file"]).values()  # mapped
            w = wrap(codes.view(layout.recipe.dtype), scale, input_scale, layout)
            aliases = [alias for alias, source in model.all_tied_weights_keys.items() if source == name]
            store.state_dict.update(dict.fromkeys([name, *aliases], w))
            store.index.setdefault(name, store.index[f"{name}.codes"])  # so that a later value goes to the disk too
        # What loading needed would keep the model from being pickled.
        model.config.quantization_config = Float8Config(self.quantization_config.recipe)
        model.hf_quantizer = Float8Quantizer(model.config.quantization_config)
        model.hf_quantizer.source_folder = self.source_folder
        model.hf_quantizer.children = own_children(model)
        update_implementations(model)

    def _check_shapes(self, model: Any) -> None:
        for name, loaded in (*model.named_parameters(), *model.named_buffers()):
            if loaded.shape != (shape := self.state.get(name, loaded).shape):
                raise RuntimeError(
                    f"{name} is {list(loaded.shape)} in the checkpoint, but {list(shape)} in the model. "
                    f"With fp8 weights, ignore_mismatched_sizes needs transformers {_CHECKS_SHAPES} or later"
                )

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Returns the native format. transformers asks for this first, so the config can still be made to agree."""
        state = model.state_dict(keep_vars=True)
        fp8 = {name: w for name, w in state.items() if isinstance(w, Float8Tensor)}
        if getattr(model, internals.HAS_ADAPTER, False):
            return None, {}  # it saves only the adapter
        refuse_set_loras(model, "save_pretrained")
        if any(isinstance(local_part(w), Float8Tensor) for name, w in state.items() if name not in fp8):
            raise ValueError(
                "the model is sharded, and transformers ignores save_pretrained's state_dict for fp8 weights. Gather "
                "them with torch's get_model_state_dict and full_state_dict=True, and pass the result to float8.save"
            )
        if not fp8:
            _detach(model)
            return None, {}
        refuse_wrappers(state)
        set_guard(vars(model.config), GUARD)
        model.config.quantization_config = self.quantization_config
        setattr(model, internals.CONVERSIONS, [])  # undoing them would rename weights, but not their descriptions

        writer, tensors = Native(Checkpoint("memory", {})), {k: v.detach() for k, v in state.items() if k not in fp8}
        entries, ties, first_names = {}, {}, {}  # type: ignore[var-annotated]
        for name in sorted(fp8, key=model.all_tied_weights_keys.__contains__):
            if (first := first_names.setdefault(id(fp8[name]), name)) != name:
                ties[name] = first
                continue
            w = internals.offloaded_parameter(model, name) if fp8[name].is_meta else fp8[name]
            entries[name] = Entry.of(w, name)
            tensors |= {key: part.contiguous() for key, part in writer.parts(name, entries[name].read()).items()}
        return tensors, writer.metadata(entries, ties)

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dequantize_(model)
        return model


def update_quantizer(model: Any) -> None:
    """Gives the model a quantizer exactly while it has fp8 weights, since `save_pretrained` needs one for them."""
    has_fp8 = any(isinstance(parameter, Float8Tensor) for parameter in model.parameters())
    if has_fp8 and getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = Float8Quantizer(Float8Config())
        model.hf_quantizer.children = own_children(model)
    elif not has_fp8 and isinstance(getattr(model, "hf_quantizer", None), Float8Quantizer):
        _detach(model)
    update_implementations(model)


def _detach(model: Any) -> None:
    conversions = getattr(model, internals.CONVERSIONS, None)
    model.hf_quantizer.remove_quantization_config(model)
    setattr(model, internals.CONVERSIONS, conversions or None)
    set_guard(vars(model.config), None)
