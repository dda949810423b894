"""The internals of diffusers that this package relies on. Nothing of it is imported until it is used."""

import contextlib
import gc
import importlib.metadata
import importlib.util
import os
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor, nn

OLDEST_DIFFUSERS = "0.43"  # as in pyproject.toml
# Attributes of a model's class.
KEEP_IN_FP32 = "_keep_in_fp32_modules"  # parts of names
PRECISION_CRITICAL = "_skip_layerwise_casting_patterns"  # regular expressions
# The layers that `fuse_qkv_projections` adds to an attention, and the layers that each one repeats.
FUSED_PROJECTIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}

# The module and the name of the function that saves a model.
SAVE_PRETRAINED = ("diffusers.models.modeling_utils", "save_pretrained")

ATTENTION_BACKEND = "_attention_backend"  # of the processors that go through diffusers' dispatcher

_OWN_FILE = "_float8_offload_file"


def has_diffusers() -> bool:
    """Tells whether a release with these internals is installed."""
    if importlib.util.find_spec("diffusers") is None:
        return False
    from packaging.version import Version  # diffusers brings it

    return Version(importlib.metadata.version("diffusers")).release >= Version(OLDEST_DIFFUSERS).release


def register_quantizer(method: str, quantizer: Any, config: Any) -> None:
    from diffusers.quantizers import auto

    auto.AUTO_QUANTIZER_MAPPING[method], auto.AUTO_QUANTIZATION_CONFIG_MAPPING[method] = quantizer, config


def runs_on_torch_attention(processor: Any) -> bool:
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    backend = getattr(processor, ATTENTION_BACKEND, None) or _AttentionBackendRegistry.get_active_backend()[0]
    return backend in ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")


def remove_from_config(model: Any, key: str) -> None:
    model._internal_dict = type(model.config)({name: value for name, value in model.config.items() if name != key})


class SingleFile(NamedTuple):
    """Says how `from_single_file` treats a class."""

    convert: Callable[..., dict[str, Tensor]] | None = None  # takes the original layout's `checkpoint`, and a `config`
    subfolder: str | None = None  # where a pipeline keeps its config


def single_file(model_class: type) -> SingleFile:
    from diffusers.loaders import single_file_model

    name = single_file_model._get_single_file_loadable_mapping_class(model_class)
    found: Any = single_file_model.SINGLE_FILE_LOADABLE_CLASSES.get(name, {})
    return SingleFile(found.get("checkpoint_mapping_fn"), found.get("default_subfolder"))


def renamed_attention_keys(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Maps the keys that early releases gave attention, such as `query` and `proj_attn`, to the model's own."""
    old_keys = {key: key for key in keys}
    model._fix_state_dict_keys_on_load(old_keys)
    return {old: new for new, old in old_keys.items() if new != old}


def is_diffusers_class(model_class: Any) -> bool:
    return hasattr(model_class, PRECISION_CRITICAL)


def is_controlnet_list(class_name: str) -> bool:
    """Tells whether the class only holds ControlNets, which diffusers saves as controlnet, controlnet_1 and so on."""
    return "MultiControlNet" in class_name


def keeps_float32(model: nn.Module, name: str) -> bool:
    return not set(name.split(".")).isdisjoint(getattr(model, KEEP_IN_FP32) or ())


def _offload_hook(module: nn.Module) -> Any:
    registry = vars(module).get("_diffusers_hook")
    return registry and registry.get_hook("group_offloading")


def offload_group(module: nn.Module) -> Any:
    """Returns the group of weights that is loaded for this module's forward, if there is one."""
    hook = _offload_hook(module)
    return hook and hook.group


def call_before_hook(module: nn.Module, function: Callable[[Any], None]) -> None:
    """Gives it the module's group, if that has a stream, before each forward's hook starts to load the next group."""
    hook = _offload_hook(module)
    if hook is None or hook.group.stream is None or hook.fn_ref.pre_forward != hook.pre_forward:
        return

    def pre_forward(*args: Any, **kwargs: Any) -> Any:
        function(hook.group)
        return hook.pre_forward(*args, **kwargs)

    hook.fn_ref.pre_forward = pre_forward


def is_prefetched(group: Any) -> bool:
    """Tells whether the forward before its own starts to load it."""
    return not group.onload_self


def parameters_of(group: Any) -> list[Tensor]:
    return [*(parameter for module in group.modules for parameter in module.parameters()), *group.parameters]


def wrap_innermost_forward(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Wraps the forward inside all hooks, where it stays however they are removed and added again."""
    innermost = vars(module)["_diffusers_hook"]._fn_refs[0]
    attribute = "forward" if innermost.original_forward is None else "original_forward"
    setattr(innermost, attribute, wrap(getattr(innermost, attribute)))


def host_copies(group: Any) -> dict[Tensor, Tensor]:
    """Returns the copies from which each streamed load starts, whatever the parameters hold."""
    return group.cpu_param_dict


def kept_by_any_group(parameter_ids: Iterable[int]) -> set[int]:
    """Returns those of the parameters that some group keeps a copy of. Nothing leads from a parameter to its group."""
    group_class = getattr(sys.modules.get("diffusers.hooks.group_offloading"), "ModuleGroup", None)

    def kept() -> set[int]:
        groups = [each for each in gc.get_referrers(group_class) if type(each) is group_class]
        keeping = [group for group in groups if host_copies(group) or is_on_disk(group)]
        return {id(parameter) for group in keeping for parameter in parameters_of(group)} & set(parameter_ids)

    if group_class is None or not kept():
        return set()
    gc.collect()  # groups whose hooks were removed do not count
    return kept()


def is_on_disk(group: Any) -> bool:
    return group.offload_to_disk_path is not None and group._is_offloaded_to_disk


def read_from_disk(group: Any) -> dict[Tensor, Tensor]:
    """Returns what is stored for each of the group's tensors. It is mapped, and takes no memory."""
    stored = safetensors.torch.load_file(group.safetensors_file_path)
    return {tensor: stored[key] for tensor, key in group.tensor_to_key.items()}


class _OwnFile:
    """Stands in for a group's file, which stays as it is, since later runs reuse it unchecked."""

    def __init__(self, group: Any) -> None:
        self.path = str(Path(group.offload_to_disk_path, f"float8_{uuid.uuid4().hex}.safetensors"))
        self.tensors = list(group.tensor_to_key)
        weakref.finalize(self, _remove, self.path)


def write_to_disk(group: Any, values: dict[Tensor, Tensor]) -> None:
    """Writes the group's values to a file that lasts as long as the group's module."""
    file, module = _OwnFile(group), group.onload_leader
    safetensors.torch.save_file({group.tensor_to_key[tensor]: value for tensor, value in values.items()}, file.path)
    if _OWN_FILE not in vars(module):
        module.register_forward_pre_hook(return_to_own_file)
    vars(module)[_OWN_FILE], group.safetensors_file_path = file, file.path


def return_to_own_file(module: nn.Module, *inputs: Any) -> None:
    """Points the group at our file again. diffusers makes its groups anew whenever it loads or unloads an adapter."""
    file, group = vars(module).get(_OWN_FILE), offload_group(module)
    if file and group and is_on_disk(group) and [*map(id, group.tensor_to_key)] == [*map(id, file.tensors)]:
        group.safetensors_file_path = file.path


def _remove(file: str) -> None:
    with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
        os.remove(file)
