"""The internals of transformers and accelerate that this package relies on. Each is imported only when it is used."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

OLDEST_TRANSFORMERS = "5.17"  # as in pyproject.toml
# Attributes of a model, of a parameter, and of an Auto class.
INITIALIZE = "_init_weights"
IGNORED_KEYS = "_keys_to_ignore_on_load_unexpected"
OPTIONAL_KEYS = "_keys_to_ignore_on_load_missing"
CONVERSIONS = "_weight_conversions"  # that save_pretrained undoes; None stands for the architecture's usual ones
HAS_ADAPTER = "_hf_peft_config_loaded"
IS_INITIALIZED = "_is_hf_initialized"
MODEL_CLASSES = "_model_mapping"


class Destination(NamedTuple):
    parameter: str
    pattern: str | None  # of the converter that stacks or splits the key, if one does


def has_transformers(oldest: str) -> bool:
    import transformers
    from packaging.version import Version  # transformers requires it

    return Version(transformers.__version__).release >= Version(oldest).release


def destinations(keys: Iterable[str], model: Any, conversions: list | None = None) -> dict[str, Destination]:
    """Where transformers loads each of a checkpoint's keys, in the order in which it takes them."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    conversions = conversion_mapping.get_model_conversion_mapping(model) if conversions is None else conversions
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    state, found = model.state_dict(), {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        found[key] = Destination(key, None) if name not in state and key in state else Destination(name, pattern)
    return found


def is_on_disk(device_map: Any, name: str) -> bool:
    from transformers.integrations.accelerate import get_device

    return isinstance(device_map, dict) and get_device(device_map, name) == "disk"


def offloaded_parameter(model: nn.Module, name: str) -> Tensor:
    from transformers.integrations.accelerate import load_offloaded_parameter

    return load_offloaded_parameter(model, name)  # type: ignore[arg-type]


def offload_store(model: nn.Module) -> Any:
    """Where accelerate's hooks look for offloaded weights."""
    maps = (getattr(getattr(module, "_hf_hook", None), "weights_map", None) for module in model.modules())
    return next(getattr(each, "dataset", each) for each in maps if each is not None)
