"""Merges into offloaded weights each time that they are loaded, so that the host or the disk holds only the base."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from float8._torch import DisableTorchFunctionSubclass
from float8.lora.weight_merge import WeightMerge
from float8.model import _diffusers
from float8.model.offload import loads_weights, wrap_loaded_forward
from float8.model.selection import Owner
from float8.model.set_loras_state import MERGING_FORWARD
from float8.tensor import Float8Tensor


class MergingForward:
    """Sits between an offloading hook and the module's own forward. The hook only ever sees the base."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.merges: dict[Owner, WeightMerge] = {}
        self.bases: dict[Owner, Any] = {}  # while the merged weights stand in their place
        self.early: dict[Owner, tuple[Tensor, Tensor]] = {}  # a prefetched base's data, and its merge

    @classmethod
    def of(cls, module: nn.Module) -> "MergingForward":
        """It is never taken out again, since other hooks may refer to it. With no merges it only passes the call on."""
        if MERGING_FORWARD not in vars(module):
            vars(module)[MERGING_FORWARD] = forward = cls(module)
            wrap_loaded_forward(module, forward._around)
            module.register_state_dict_pre_hook(_warn_of_base)
        forward = vars(module)[MERGING_FORWARD]
        forward.watch_for_prefetch()
        return forward

    def watch_for_prefetch(self) -> None:
        _diffusers.call_before_hook(self.module, functools.partial(self._merge_early, self))

    def clear(self) -> None:
        self.merges.clear()
        self.early.clear()

    def _around(self, forward: Callable[..., Any]) -> "MergingForward":
        functools.update_wrapper(self, forward, updated=())  # callers look at a forward's signature
        self._forward = forward
        # A compiled graph sees none of these, and so serves any set of LoRAs.
        self._merge_early, self._merge, self._restore = map(torch.compiler.disable, (_merge_early, _merge, _restore))
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._merge(self)
        try:
            return self._forward(*args, **kwargs)
        finally:
            self._restore(self)


def _merge_early(forward: MergingForward, group: Any) -> None:
    """The GPU would be idle while the hook waits for this group's copy and starts the next. So it merges meanwhile."""
    forward.early.clear()
    if not _diffusers.is_prefetched(group):
        return
    for owner, merge in forward.merges.items():
        base = owner.parameter
        if isinstance(base, Float8Tensor) and base._qdata.is_cuda:
            if not forward.early:
                torch.accelerator.current_stream(base._qdata.get_device()).wait_stream(group.stream)
            forward.early[owner] = base._qdata, merge(base, _revision(base, group))


def _revision(base: Float8Tensor, group: Any) -> Hashable:
    """Changes when the group's copy on the host is written to. None if there is none, or it counts no writes."""
    source = _diffusers.host_copies(group).get(base)
    if not isinstance(source, Float8Tensor):
        return None
    try:
        with DisableTorchFunctionSubclass():
            return group, base._version, source._qdata._version, source._scale._version
    except RuntimeError:  # they were made in inference mode
        return None


def _merge(forward: MergingForward) -> None:
    """Changes nothing unless all succeed."""
    early, forward.early = forward.early, {}
    merged: dict[Owner, Any] = {}
    for owner, merge in forward.merges.items():
        if owner.module is not forward.module and loads_weights(owner.module):
            raise RuntimeError(f"the offloading of {owner.name} has changed: call set_loras again")
        qdata, merged[owner] = early.get(owner, (None, None))
        if qdata is None or qdata is not getattr(owner.parameter, "_qdata", None):
            merged[owner] = merge(owner.parameter)
    if merged and not early:
        forward.watch_for_prefetch()  # diffusers makes its hooks anew whenever it loads an adapter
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
