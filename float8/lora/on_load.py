"""Merges into offloaded weights each time that they are loaded, so that the host or the disk holds only the base."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from float8._compat import _diffusers, _torch
from float8._compat._torch import own_parameters
from float8.lora.weight_merge import WeightMerge
from float8.model.selection import Owner
from float8.offload.weight_store import loads_weights, wrap_loaded_forward
from float8.tensor import Float8Tensor
from float8.tensor.base import UNCUT

MERGING_FORWARD = "_float8_merging_forward"  # an attribute of a module whose forward loads offloaded weights


class MergedOnLoad:
    """Records the LoRAs of a weight that holds its base, except during the forward of the module that loads it."""

    def __init__(self, name: str, merge: WeightMerge, owners: list[Owner], loaders: list[nn.Module]) -> None:
        self.name = name  # as the call that set the LoRAs knew the weight
        self._forwards = {owner: MergingForward.of(loader) for owner, loader in zip(owners, loaders, strict=True)}
        for owner, forward in self._forwards.items():
            forward.merges[owner] = merge

    def stop(self) -> None:
        for owner, forward in self._forwards.items():
            forward.merges.pop(owner, None)
            forward.early.pop(owner, None)


class EarlyMerge(NamedTuple):
    """Swaps a prefetched weight's data, as the hook does, since a new Float8Tensor takes longer than a launch."""

    weight: Float8Tensor
    base: tuple[Tensor, Tensor]  # data and scale
    merged: tuple[Tensor, Tensor]

    def swap_in(self) -> None:
        self.weight._qdata, self.weight._scale = self.merged

    def swap_out(self) -> None:
        if self.weight._qdata is self.merged[0]:  # or the hook of a tied weight has replaced it
            self.weight._qdata, self.weight._scale = self.base


class MergingForward:
    """Sits between an offloading hook and the module's own forward. The hook only ever sees the base."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.merges: dict[Owner, WeightMerge] = {}
        self.bases: dict[Owner, Any] = {}  # while the merged weights stand in their place
        self.early: dict[Owner, EarlyMerge] = {}  # from before the hook until the forward ends

    @classmethod
    def of(cls, module: nn.Module) -> "MergingForward":
        """Returns the module's wrapper. It stays for good, since hooks may refer to it, and idles without merges."""
        if MERGING_FORWARD not in vars(module):
            vars(module)[MERGING_FORWARD] = forward = cls(module)
            wrap_loaded_forward(module, forward._around)
        forward = vars(module)[MERGING_FORWARD]
        forward.watch_for_prefetch()
        return forward

    def watch_for_prefetch(self) -> None:
        _diffusers.call_before_hook(self.module, functools.partial(self._merge_early, self))

    def _around(self, forward: Callable[..., Any]) -> "MergingForward":
        functools.update_wrapper(self, forward, updated=())  # callers look at a forward's signature
        self._forward = forward
        # A compiled graph sees none of these, and so serves any set of LoRAs.
        self._merge_early, self._merge, self._restore = map(torch.compiler.disable, (_merge_early, _merge, _restore))
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run_merged(*args, **kwargs)
        except BaseException:  # Ctrl-C may also come halfway through merging or restoring.
            self._restore(self)
            raise

    def _run_merged(self, *args: Any, **kwargs: Any) -> Any:
        """Stands apart, since Dynamo compiles nothing of a function whose graph breaks within a `try`."""
        self._merge(self)
        result = self._forward(*args, **kwargs)
        self._restore(self)
        return result


def _merge_early(forward: MergingForward, group: Any) -> None:
    """Merges a prefetched group while the hook waits for its copy and starts the next, when the GPU would be idle."""
    forward.early.clear()
    if not _diffusers.is_prefetched(group):
        return
    for owner, merge in forward.merges.items():
        base = owner.parameter
        if isinstance(base, Float8Tensor) and base._qdata.is_cuda and base._layout.window == UNCUT:
            if not forward.early:
                torch.accelerator.current_stream(base._qdata.get_device()).wait_stream(group.stream)
            merged = merge.data_and_scale(base, _revision(base, group))
            forward.early[owner] = EarlyMerge(base, (base._qdata, base._scale), merged)


def _revision(base: Float8Tensor, group: Any) -> Hashable:
    """Returns a value that changes when the group's copy on the host is written to, or None if that cannot be told."""
    source = _diffusers.host_copies(group).get(base)
    if not isinstance(source, Float8Tensor):
        return None
    try:
        return group, _torch.version(source._qdata), _torch.version(source._scale)
    except RuntimeError:  # they were made in inference mode
        return None


def _merge(forward: MergingForward) -> None:
    """Puts the merged weights in the place of their bases. It changes nothing unless all merges succeed."""
    merged: dict[Owner, Any] = {}
    for owner, merge in forward.merges.items():
        if owner.module is not forward.module and loads_weights(owner.module):
            raise RuntimeError(f"the offloading of {owner.name} has changed: call set_loras again")
        early = forward.early.get(owner)
        if early is None or early.weight._qdata is not early.base[0]:  # the hook may have loaded it again
            forward.early.pop(owner, None)
            merged[owner] = merge(owner.parameter)
    if merged:
        forward.watch_for_prefetch()  # diffusers makes its hooks anew whenever it loads an adapter
    for early in forward.early.values():
        early.swap_in()
    for owner, weight in merged.items():
        weight._is_param = True  # all that nn.Parameter does to a subclass, at a fraction of the cost
        forward.bases[owner], own_parameters(owner.module)[owner.attribute] = owner.parameter, weight


def _restore(forward: MergingForward) -> None:
    """Puts the bases back. It forgets them only afterwards, so a second call completes one that was interrupted."""
    for early in forward.early.values():
        early.swap_out()
    for owner, base in forward.bases.items():
        own_parameters(owner.module)[owner.attribute] = base
    forward.early.clear()
    forward.bases.clear()
