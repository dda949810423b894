"""The internals of accelerate's hooks that this package relies on."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _hooks(module: nn.Module) -> tuple:
    hook = vars(module).get("_hf_hook")
    return () if hook is None else getattr(hook, "hooks", (hook,))


def offload_hook(module: nn.Module) -> Any:
    """The hook that loads weights for this module's forward, and leaves them on the meta device after it."""
    return next((hook for hook in _hooks(module) if getattr(hook, "offload", False) is True), None)


def execution_device(module: nn.Module) -> torch.device | None:
    devices = (getattr(hook, "execution_device", None) for hook in _hooks(module))
    return next((torch.device(device) for device in devices if device is not None), None)


def wrap_innermost_forward(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Inside the hook, where it stays however that is removed and added again."""
    module._old_forward = wrap(module._old_forward)


def read_offloaded(hook: Any, name: str) -> Tensor:
    return hook.weights_map[name]


def write_offloaded(hook: Any, name: str, value: Tensor) -> None:
    """In front of the hook's own weights, which may be on disk, or the user's state dict."""
    if not isinstance(hook.weights_map, collections.ChainMap):
        hook.weights_map = collections.ChainMap({}, hook.weights_map)
    hook.weights_map[name] = value
