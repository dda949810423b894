"""Merges into offloaded weights each time that they are loaded, so that the host or the disk holds only the base."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from float8.lora.weight_merge import WeightMerge
from float8.model.offload import loads_weights, wrap_loaded_forward
from float8.model.selection import Owner
from float8.model.set_loras_state import MERGING_FORWARD


class MergingForward:
    """Sits between an offloading hook and the module's own forward. The hook only ever sees the base."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.merges: dict[Owner, WeightMerge] = {}
        self.bases: dict[Owner, Any] = {}  # while the merged weights stand in their place

    @classmethod
    def of(cls, module: nn.Module) -> "MergingForward":
        """It is never taken out again, since other hooks may refer to it. With no merges it only passes the call on."""
        if MERGING_FORWARD not in vars(module):
            vars(module)[MERGING_FORWARD] = forward = cls(module)
            wrap_loaded_forward(module, forward._around)
            module.register_state_dict_pre_hook(_warn_of_base)
        return vars(module)[MERGING_FORWARD]

    def _around(self, forward: Callable[..., Any]) -> "MergingForward":
        functools.update_wrapper(self, forward, updated=())  # callers look at a forward's signature
        self._forward = forward
        # A compiled graph sees neither, and so serves any set of LoRAs.
        self._merge, self._restore = map(torch.compiler.disable, (_merge, _restore))
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._merge(self)
        try:
            return self._forward(*args, **kwargs)
        finally:
            self._restore(self)


def _merge(forward: MergingForward) -> None:
    """Changes nothing unless all succeed."""
    for owner in forward.merges:
        if owner.module is not forward.module and loads_weights(owner.module):
            raise RuntimeError(f"the offloading of {owner.name} has changed: call set_loras again")
    with torch.no_grad():
        merged: dict[Owner, Any] = {owner: merge(owner.parameter) for owner, merge in forward.merges.items()}
    for owner, weight in merged.items():
        weight._is_param = True  # all that nn.Parameter does to a subclass, at a fraction of the cost
        forward.bases[owner], owner.module._parameters[owner.attribute] = owner.parameter, weight


def _restore(forward: MergingForward) -> None:
    while forward.bases:
        owner, base = forward.bases.popitem()
        owner.module._parameters[owner.attribute] = base


def _warn_of_base(module: nn.Module, *args: Any) -> None:
    if vars(module)[MERGING_FORWARD].merges:
        message = "offloaded weights get their LoRAs as they are loaded, so this state dict lacks them. See apply_lora_"
        warnings.warn(message, stacklevel=1)
