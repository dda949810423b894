"""The internals of transformers and accelerate that this package relies on. Each is imported only when it is used."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from float8._compat.classes import is_a

OLDEST_TRANSFORMERS = "5.17"  # as in pyproject.toml
# Attributes of a model, of a parameter, of a config, and of an Auto class.
INITIALIZE = "_init_weights"
IGNORED_KEYS = "_keys_to_ignore_on_load_unexpected"
OPTIONAL_KEYS = "_keys_to_ignore_on_load_missing"
ATTENTION_SETTING = "_attn_implementation"
CONVERSIONS = "_weight_conversions"  # that save_pretrained undoes; None stands for the architecture's usual ones
HAS_ADAPTER = "_hf_peft_config_loaded"
TIES = "all_tied_weights_keys"  # from the names of tied parameters to those of their sources
IS_INITIALIZED = "_is_hf_initialized"
COMMIT = "_commit_hash"  # that the hub supplied. Only older releases record it
MODEL_CLASSES = "_model_mapping"
GATE = "_apply_gate"  # the method of experts that joins their gates and values
DEFAULT_GATE = "_default_apply_gate"  # the function of experts that have no gate of their own; it only buys speed
# A model that overrides one of these does something of its own between two steps.
GENERATION_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")


class Destination(NamedTuple):
    parameters: tuple[str, ...]  # several if the key is split
    pattern: str | None = None  # by which a converter takes the key, to stack or split it
    converter: Any = None

    @property
    def parameter(self) -> str:
        return self.parameters[0]

    @property
    def converts_whole_layer(self) -> bool:
        """Tells whether the converter's pattern names a module, and so also takes the scales beside its weight."""
        return self.pattern is not None and "weight" not in self.pattern

    @property
    def operations(self) -> list[str]:
        """Names the classes of the converter's steps."""
        return [type(each).__name__ for each in self.converter.operations] if self.converter else []


def has_transformers(oldest: str) -> bool:
    import transformers
    from packaging.version import Version  # transformers requires it

    return Version(transformers.__version__).release >= Version(oldest).release


def has_conversions(model: nn.Module) -> bool:
    """Tells whether transformers can say where the keys of a checkpoint go in this model."""
    return is_a(model, "PreTrainedModel") and has_transformers(OLDEST_TRANSFORMERS)


def destinations(keys: Iterable[str], model: Any, conversions: list | None = None) -> dict[str, Destination]:
    """Returns where transformers loads each of a checkpoint's keys, in the order in which it takes them."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    conversions = conversion_mapping.get_model_conversion_mapping(model) if conversions is None else conversions
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, found = model.state_dict(), {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            found[key] = Destination((key,))
        elif pattern is None:
            found[key] = Destination((name,))
        else:
            first, *others = by_pattern[pattern].target_patterns
            names = (name, *(name.replace(first, other) for other in others))
            found[key] = Destination(names, pattern, by_pattern[pattern])
    return found


def converted(tensors: dict[str, Tensor], found: dict[str, Destination], model: Any) -> dict[str, Tensor]:
    """Returns the parameters that transformers makes of keys with one destination."""
    first = found[next(iter(tensors))]
    converter = copy.deepcopy(first.converter)
    for key, tensor in tensors.items():
        converter.add_tensor(first.parameter, key, found[key].pattern, tensor)
    results = converter.convert(first.parameter, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


class _SqueezeOnlyExperts(TorchFunctionMode):
    """Older releases unstack experts with `squeeze()`, which would dequantize them."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is Tensor.squeeze and len(args) == 1 and not kwargs and args[0].shape[:-2] == (1,):
            args = (*args, 0)
        return function(*args, **(kwargs or {}))


class Reversal:
    """Turns a model's own names and layouts back into those of its architecture's checkpoints."""

    def __init__(self, model: Any) -> None:
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading

        # A prefix is put back only where the model's own checkpoint had it.
        used = {(*each.source_patterns, each.scope_prefix) for each in getattr(model, CONVERSIONS, None) or ()}
        conversions = [
            each
            for each in conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(each, loading.PrefixChange) or (*each.source_patterns, each.scope_prefix) in used
        ]
        self._converters = [c.reverse_transform() for c in conversions[::-1] if isinstance(c, loading.WeightConverter)]
        stand_in = copy.copy(model)
        setattr(stand_in, CONVERSIONS, conversions)
        self._revert = functools.partial(loading.revert_weight_conversion, stand_in)

    def apply(self, part_of_state_dict: dict[str, Any]) -> dict[str, Any]:
        with _SqueezeOnlyExperts():
            return self._revert(part_of_state_dict)

    def group_of(self, name: str) -> str | None:
        """Returns a key that is shared by parameters which are converted together, or None for a mere renaming."""
        matches = (converter.rename_source_key(name) for converter in self._converters)
        return next((renamed for renamed, pattern in matches if pattern is not None), None)


def is_on_disk(device_map: Any, name: str) -> bool:
    from transformers.integrations.accelerate import get_device

    return isinstance(device_map, dict) and get_device(device_map, name) == "disk"


def offloaded_parameter(model: nn.Module, name: str) -> Tensor:
    from transformers.integrations.accelerate import load_offloaded_parameter

    return load_offloaded_parameter(model, name)  # type: ignore[arg-type]


def offload_store(model: nn.Module) -> Any:
    """Returns where accelerate's hooks look for offloaded weights."""
    maps = (getattr(getattr(module, "_hf_hook", None), "weights_map", None) for module in model.modules())
    return next(getattr(each, "dataset", each) for each in maps if each is not None)


def attention_of(model: Any) -> str:
    return model.config.get_text_config(decoder=True)._attn_implementation


def uses_attention_interface(model: Any) -> bool:
    """Tells whether the arguments that the model passes to an attention function say all that its attention does."""
    if attention_of(model) == "eager":
        return any(getattr(model, name) for name in ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn"))
    return attention_of(model).startswith(("sdpa", "flash_attention", "flex_attention"))


def prepare_for_decoding(config: Any, attention: str) -> None:
    """Changes this config alone, and none that it holds. Dense experts get the form in which transformers decodes."""
    vars(config)["_attn_implementation_internal"] = attention
    if config._experts_implementation == "grouped_mm":
        vars(config)["_experts_implementation_internal"] = "batched_mm"


def prefill(model: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
    """Runs the part of the prompt that the cache lacks, in chunks if the config asks for that."""
    return model._prefill(input_ids, generation_config, model_kwargs)


def pad_token(generation_config: Any) -> Tensor | None:
    return generation_config._pad_token_tensor
