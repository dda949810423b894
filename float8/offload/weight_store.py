"""Where a model's parameters rest between forward passes. An offloaded one may hold a placeholder, or a mere copy."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from float8._compat import _accelerate, _diffusers, _torch
from float8.model.selection import Owner
from float8.tensor import Float8Tensor
from float8.tensor.writes import has_same_storage


def loads_weights(module: nn.Module) -> bool:
    """Tells whether a hook brings weights in for each of this module's forward passes."""
    return _diffusers.offload_group(module) is not None or _accelerate.offload_hook(module) is not None


def is_offloaded_to_disk(model: nn.Module) -> bool:
    """Tells whether diffusers keeps weights on disk, which leaves uninitialized memory in the parameters."""
    return any(map(_diffusers.is_on_disk, filter(None, map(_diffusers.offload_group, model.modules()))))


def refuse_weights_kept_by_hooks(model: nn.Module, action: str) -> None:
    """Stops an action that replaces parameters, if hooks would go on loading the old ones."""
    groups = filter(None, map(_diffusers.offload_group, model.modules()))
    if any(_diffusers.is_on_disk(group) or _diffusers.host_copies(group) for group in groups):
        raise ValueError(f"diffusers' offloading keeps its own copy of the weights. Call {action} before offloading")


def wrap_loaded_forward(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Wraps the part of the module's forward during which its weights are loaded."""
    library = _accelerate if _accelerate.offload_hook(module) else _diffusers
    library.wrap_innermost_forward(module, wrap)


class WeightStore:
    """Reads and replaces a model's parameters, offloaded or not. Writes are complete once its `with` block ends."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        for module in model.modules():
            _diffusers.return_to_own_file(module)
        self._groups: dict[int, list] = collections.defaultdict(list)  # by parameter
        for group in dict.fromkeys(filter(None, map(_diffusers.offload_group, model.modules()))):
            for parameter in _diffusers.parameters_of(group):
                self._groups[id(parameter)].append(group)
        self._unsaved: dict[Any, dict[Tensor, Tensor]] = {}  # by group on disk

    def __enter__(self) -> "WeightStore":
        return self

    def __exit__(self, *error: Any) -> None:
        self._save()

    def _enclosing(self, owner: Owner) -> list[tuple[nn.Module, str]]:
        """Returns the modules around a parameter, from its own outwards, and its name in each."""
        path = owner.name.split(".")
        return [(self._modules[".".join(path[:i])], ".".join(path[i:])) for i in reversed(range(len(path)))]

    def _accelerate_hook(self, owner: Owner) -> tuple[Any, str] | None:
        hooks = ((_accelerate.offload_hook(module), name) for module, name in self._enclosing(owner))
        return next(((hook, name) for hook, name in hooks if hook), None) if owner.parameter.is_meta else None

    def loader_of(self, owner: Owner) -> nn.Module | None:
        """Returns the module whose forward loads the parameter.

        None if it stays, or moves only with the whole model.
        """
        if id(owner.parameter) in self._groups or owner.parameter.is_meta:
            return next((module for module, _ in self._enclosing(owner) if loads_weights(module)), None)
        return None

    def execution_device(self, owner: Owner) -> torch.device:
        if groups := self._groups.get(id(owner.parameter)):
            return torch.device(groups[0].onload_device)
        devices = (_accelerate.execution_device(module) for module, _ in self._enclosing(owner))
        return next(filter(None, devices), owner.parameter.device)

    def is_on_disk(self, owner: Owner) -> bool:
        """Tells whether diffusers keeps the parameter on disk, which it does only with dense ones."""
        return any(map(_diffusers.is_on_disk, self._groups.get(id(owner.parameter), ())))

    def refuse_unseen_offloading(self, owners: list[Owner]) -> None:
        """Raises if the hooks of a module around this model would go on loading the old values of these parameters."""
        unhooked = {id(owner.parameter): owner for owner in owners if id(owner.parameter) not in self._groups}
        if not any(owner.parameter.is_cpu for owner in unhooked.values()):
            return
        if kept := _diffusers.kept_by_any_group(unhooked.keys()):
            name = unhooked[kept.pop()].name
            raise ValueError(f"{name} is offloaded by a module around this one. Pass that module, not a part of it")

    def read(self, owner: Owner) -> Tensor:
        parameter = owner.parameter
        if found := self._accelerate_hook(owner):
            return _accelerate.read_offloaded(*found).detach().to(parameter.dtype)
        for group in self._groups.get(id(parameter), ()):
            if _diffusers.is_on_disk(group):
                return (self._unsaved.get(group) or _diffusers.read_from_disk(group))[parameter]
            return _diffusers.host_copies(group).get(parameter, parameter).detach()
        return parameter.detach()

    def write(self, owners: list[Owner], value: Tensor, in_place: bool = False) -> None:
        """Gives a parameter new values. It stays the same object, since hooks and optimizers refer to it.

        Args:
            in_place: keeps the addresses of what is on an accelerator, which a CUDA graph may have recorded.
                Memory that other tensors use too is left to them.
        """
        for owner in owners:
            if found := self._accelerate_hook(owner):
                _accelerate.write_offloaded(*found, value := value.cpu())
        if (parameter := owners[0].parameter).is_meta:
            return
        for group in self._groups.get(id(parameter), ()):
            if _diffusers.is_on_disk(group):
                if group not in self._unsaved:
                    self._save()  # one group at a time is held, and its file is written once
                    self._unsaved[group] = _diffusers.read_from_disk(group)
                self._unsaved[group][parameter] = value.cpu()
                if parameter.device == group.offload_device != group.onload_device:
                    return  # it is a placeholder
            elif (old := _diffusers.host_copies(group).get(parameter)) is not None:
                value = value.cpu().pin_memory() if old.is_pinned() else value.cpu()
                _diffusers.host_copies(group)[parameter] = value
        with torch.inference_mode(parameter.is_inference()), torch.no_grad():
            if in_place and not parameter.is_cpu and _can_be_overwritten(parameter, value):
                parameter.copy_(value)
            else:
                parameter.data = value.to(parameter.device, copy=value.is_inference() != parameter.is_inference())

    def _save(self) -> None:
        while self._unsaved:
            group, values = self._unsaved.popitem()
            _diffusers.write_to_disk(group, {tensor: value.contiguous() for tensor, value in values.items()})


def _can_be_overwritten(parameter: Tensor, value: Tensor) -> bool:
    if isinstance(parameter, Float8Tensor):
        return has_same_storage(parameter, value) and not any(map(_is_shared, (parameter._qdata, parameter._scale)))
    return not _is_shared(parameter)


def _is_shared(tensor: Tensor) -> bool:
    """Tells whether anything uses its memory besides the tensor, the base that it keeps alive, and the asking."""
    return _torch.storage_use_count(tensor.untyped_storage()) > 2 + _torch.is_view(tensor)
