"""The internals of accelerate's hooks that this package relies on."""

import collections
import contextlib
import os
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

HOOK = "_hf_hook"  # the attribute of a module


def _hooks(module: nn.Module) -> tuple:
    hook = vars(module).get(HOOK)
    return () if hook is None else getattr(hook, "hooks", (hook,))


def offload_hook(module: nn.Module) -> Any:
    """Returns the hook that loads weights for this module's forward, and leaves them on the meta device after it."""
    return next((hook for hook in _hooks(module) if getattr(hook, "offload", False) is True), None)


def execution_device(module: nn.Module) -> torch.device | None:
    devices = (getattr(hook, "execution_device", None) for hook in _hooks(module))
    return next((torch.device(device) for device in devices if device is not None), None)


def wrap_innermost_forward(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Wraps the forward inside the hook, where it stays however the hook is removed and added again."""
    module._old_forward = wrap(module._old_forward)


def read_offloaded(hook: Any, name: str) -> Tensor:
    return hook.weights_map[name]


def write_offloaded(hook: Any, name: str, value: Tensor) -> None:
    """Puts a value in front of the hook's own weights, which may be on disk, or the user's state dict."""
    if not isinstance(hook.weights_map, collections.ChainMap):
        hook.weights_map = collections.ChainMap({}, hook.weights_map)
    hook.weights_map[name] = value


def loaded_modules(hook: Any, module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """Returns the modules whose own parameters this module's hook loads, with their names in it."""
    return module.named_modules() if hook.place_submodules else [("", module)]


@contextlib.contextmanager
def while_loaded(module: nn.Module, context: Callable[[], AbstractContextManager]) -> Iterator[None]:
    """Enters a context each time that the module's hook has loaded its weights, until it unloads them."""
    inner: Any = module._old_forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with context():
            return inner(*args, **kwargs)

    vars(module)["_old_forward"] = forward
    try:
        yield
    finally:
        vars(module)["_old_forward"] = inner


def _store_and_key(hook: Any, name: str) -> tuple[Any, str]:
    """Finds the store of the whole model, of which a hook usually has a view under its module's prefix."""
    weights = hook.weights_map
    while isinstance(weights, collections.ChainMap) and name not in weights.maps[0]:
        weights = weights.maps[-1]
    return (weights.dataset, weights.prefix + name) if hasattr(weights, "dataset") else (weights, name)


def _has_files(store: Any) -> bool:
    return hasattr(store, "save_folder")


def address(hook: Any, name: str) -> Hashable:
    """Returns a value that is equal for two names only if the store holds one tensor for both."""
    store, key = _store_and_key(hook, name)
    if _has_files(store) and key not in store.state_dict:
        entry = store.index.get(key, {})  # a head that is tied to a resident weight may have none
        return entry.get("safetensors_file"), entry.get("weight_name", key)
    tensors = store.state_dict if _has_files(store) else store
    if not isinstance(tensors, dict) or not (tensor := tensors[key]).data_ptr():  # another mapping may read anew
        return id(store), key
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def offload_folder(hook: Any, name: str) -> str | None:
    """Returns where a new value belongs if the weight is on disk, or None if it is in memory."""
    weights: Any = hook.weights_map
    weights = weights.maps[-1] if isinstance(weights, collections.ChainMap) else weights
    store = getattr(weights, "dataset", None)
    if store is None or not _has_files(store) or weights.prefix + name not in store.index:
        return None
    if store.save_folder is None:
        return tempfile.gettempdir()
    os.makedirs(store.save_folder, exist_ok=True)
    return os.fspath(store.save_folder)


def copy_state_dicts(model: nn.Module) -> None:
    """Has the model's hooks refer to shallow copies of their state dicts, which may be the user's own."""
    copies: dict[int, tuple[Any, Any]] = {}  # with the original, so that its id stays its own
    for module in model.modules():
        for hook in _hooks(module):
            weights = getattr(hook, "weights_map", None)
            if hasattr(weights, "dataset"):
                hook.weights_map.dataset = _copy_once(hook.weights_map.dataset, copies)
            elif weights is not None and not isinstance(weights, collections.ChainMap):
                hook.weights_map = _copy_once(weights, copies)


def _copy_once(store: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    if id(store) not in copies:
        if _has_files(store):  # accelerate has made this one
            store.state_dict, duplicate = _copy_once(store.state_dict, copies), store
        else:
            duplicate = dict(store) if isinstance(store, dict) else collections.ChainMap({}, store)
        copies[id(store)] = store, duplicate
    return copies[id(store)][1]


def replace_offloaded(hook: Any, name: str, value: Tensor) -> None:
    """Replaces an offloaded value and frees the old one. It needs `copy_state_dicts` first, and touches no file."""
    if isinstance(hook.weights_map, collections.ChainMap):
        hook.weights_map[name] = value
    else:
        store, key = _store_and_key(hook, name)
        (store.state_dict if _has_files(store) else store)[key] = value


def forget_ties(hook: Any) -> None:
    """Clears the hooks' table of tied weights. It goes by address, which another tensor may get once one is freed."""
    if hook.tied_params_map:
        hook.tied_params_map.clear()
