"""diffusers' quantizer for `quant_method: "float8"`. Importing this registers it."""

import warnings
from typing import Any

import torch
from diffusers.quantizers import DiffusersQuantizer
from torch import Tensor, nn

from float8._compat._diffusers import register_quantizer, remove_from_config
from float8.checkpoint import Checkpoint, Entry, open_checkpoint
from float8.checkpoint.formats.native import Native
from float8.checkpoint.intended_readers import refuse_wrappers
from float8.integrations.config import Float8Config
from float8.metadata import CheckpointError, mismatch, some
from float8.model.conversion import dequantize_, quantize_weight
from float8.model.selection import Weight, select_weights
from float8.recipe import FORMATS
from float8.tensor import Float8Tensor


class Float8Quantizer(DiffusersQuantizer):
    quantization_config: Any
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.stored: Checkpoint | None = None  # if the folder's config.json says float8
        self.chosen: dict[str, Weight] = {}  # otherwise, what is quantized as it is read
        self.fp8_names: set[str] = set()

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values() and self.fp8_names:
            warnings.warn(
                "with a device_map that names the disk, diffusers stores offloaded weights densely. To keep them in "
                "fp8, open the model with float8.from_pretrained(..., mmap=True) and offload it",
                stacklevel=1,
            )

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        """Names the default dtype, in which diffusers loads anyway, so that the config records it."""
        return torch_dtype or torch.get_default_dtype()

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        if not self.pre_quantized:
            return loaded_keys
        self.stored = open_checkpoint(checkpoint_files[0])
        self.fp8_names = {name for name, entry in self.stored.entries.items() if entry.recipe}
        return list(self.stored.entries)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Takes one shard. An fp8 weight is read again with its scales, which may lie in another."""
        if self.stored is None:
            if bare := [name for name, tensor in state_dict.items() if tensor.dtype in FORMATS]:
                raise ValueError(f"{some(bare)} are fp8 already, and may have scales; use float8.from_pretrained")
            return state_dict
        stored = self.stored
        return {name: entry.read() for name, entry in stored.entries.items() if stored.holder_of(name) in state_dict}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        model.is_quantized = False  # or diffusers would refuse to cast it
        if self.stored is None:
            config = self.quantization_config
            weights = select_weights(model, config.recipe, config.filter_fn, config.convolutions, config.overrides)
            self.chosen = {owner.name: weight for weight in weights if not weight.skipped for owner in weight.owners}
            self.fp8_names = set(self.chosen)

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, torch.dtype]:
        """Counts fp8 weights as bytes in the sizes by which device_map="auto" plans."""
        return dict.fromkeys(self.fp8_names, torch.uint8)

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        """Raises for keys that are missing or left over, which diffusers would only log."""
        if self.stored is not None:
            extra = sorted(self.fp8_names - model.state_dict().keys())
            if problem := mismatch(sorted(missing_keys), extra, "the fp8 weights "):
                raise CheckpointError(problem, self.stored.folder)
        return missing_keys

    def check_if_quantized_param(self, model: Any, param_value: Tensor, param_name: str, *_: Any, **__: Any) -> bool:
        is_wanted = param_name in self.fp8_names or isinstance(param_value, Float8Tensor)
        return is_wanted and param_value.shape == model.get_parameter(param_name).shape  # or diffusers raises

    def create_quantized_param(self, model: Any, value: Tensor, name: str, device: Any, *_: Any, **__: Any) -> Any:
        value = value.to(device)
        if not isinstance(value, Float8Tensor):
            value = quantize_weight(self.chosen[name].owners[0], value, self.chosen[name].recipe)
        module_name, attribute = name.rpartition(".")[::2]
        model.get_submodule(module_name).register_parameter(attribute, nn.Parameter(value, requires_grad=False))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # What loading needed would keep the model from being copied and pickled.
        self.stored, self.chosen = None, {}
        self.quantization_config = Float8Config(self.quantization_config.recipe)
        model.register_to_config(quantization_config=self.quantization_config)

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the native format, for safetensors or for a pickle."""
        entries = {name: Entry.of(w, name) for name, w in state_dict.items() if isinstance(w, Float8Tensor)}
        if any(state_dict[name].is_meta for name in entries):
            raise ValueError("the model's weights are offloaded, and hold no values; save it before offloading")
        refuse_wrappers(state_dict)
        if not (entries and safe_serialization):
            return state_dict, {}
        writer = Native(Checkpoint("memory", {}))
        parts = {key: part for name, each in entries.items() for key, part in writer.parts(name, each.read()).items()}
        return state_dict | parts, writer.metadata(entries, {})

    def dequantize(self, model: Any) -> Any:
        dequantize_(model)  # which takes this quantizer off
        return model


register_quantizer("float8", Float8Quantizer, Float8Config)


def update_quantizer(model: Any) -> None:
    """Gives the model a quantizer exactly while it has fp8 weights, since `save_pretrained` needs one for them."""
    has_fp8 = any(isinstance(parameter, Float8Tensor) for parameter in model.parameters())
    if has_fp8 and getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = Float8Quantizer(config := Float8Config())
        model.register_to_config(quantization_config=config)
    elif not has_fp8 and isinstance(getattr(model, "hf_quantizer", None), Float8Quantizer):
        del model.hf_quantizer
        vars(model).pop("quantization_method", None)
        remove_from_config(model, "quantization_config")
