"""Reads and replaces a model's parameters, wherever they rest between forward passes.

accelerate leaves placeholders on the meta device, and makes them anew after each forward, so they tell neither values
nor ties. diffusers keeps the parameters, and swaps their data a group at a time.
"""

import collections
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from float8._compat import _accelerate, _diffusers, _torch
from float8._compat._torch import own_buffers, own_parameters
from float8._compat._transformers import TIES
from float8.model.selection import Owner, owners_by_parameter, require_module
from float8.tensor import Float8Tensor
from float8.tensor.base import wrap
from float8.tensor.writes import has_same_storage


def loads_weights(module: nn.Module) -> bool:
    """Tells whether a hook brings weights in for each of this module's forward passes."""
    return _diffusers.offload_group(module) is not None or _accelerate.offload_hook(module) is not None


def is_offloaded_to_disk(model: nn.Module) -> bool:
    """Tells whether diffusers keeps weights on disk, which leaves uninitialized memory in the parameters."""
    return any(map(_diffusers.is_on_disk, _groups_in(model)))


def refuse_weights_kept_by_hooks(model: nn.Module, action: str) -> None:
    """Stops an action that replaces parameters, if hooks would go on loading the old ones."""
    if any(_diffusers.is_on_disk(group) or _diffusers.host_copies(group) for group in _groups_in(model)):
        raise ValueError(f"diffusers' offloading keeps its own copy of the weights. Call {action} before offloading")


def wrap_loaded_forward(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Wraps the part of the module's forward during which its weights are loaded."""
    library = _accelerate if _accelerate.offload_hook(module) else _diffusers
    library.wrap_innermost_forward(module, wrap)


class _Place(NamedTuple):
    """Says where accelerate keeps a tensor."""

    loader: nn.Module  # whose forward loads the tensor
    hook: Any
    name: str  # of the tensor, in that module


class WeightStore:
    """Reaches a model's parameters, offloaded or not. A `write` is complete once the store's `with` block ends."""

    def __init__(self, model: nn.Module) -> None:
        require_module(model)
        self._model, self._has_own_stores = model, False
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._places: dict[nn.Module, _Place] = {}  # of each module that holds accelerate's placeholders
        for loader in model.modules():
            _diffusers.return_to_own_file(loader)
            if hook := _accelerate.offload_hook(loader):
                for name, module in _accelerate.loaded_modules(hook, loader):
                    self._places[module] = _Place(loader, hook, f"{name}." if name else "")
        self._groups: dict[int, list] = collections.defaultdict(list)  # diffusers', by parameter
        for group in _groups_in(model):
            for parameter in _diffusers.parameters_of(group):
                self._groups[id(parameter)].append(group)
        self._unsaved: dict[Any, dict[Tensor, Tensor]] = {}  # by group on disk

    def __enter__(self) -> "WeightStore":
        return self

    def __exit__(self, *error: Any) -> None:
        self._save()

    def _place_of(self, owner: Owner) -> _Place | None:
        place = self._places.get(owner.module)
        return place and place._replace(name=place.name + owner.attribute)

    def _enclosing(self, owner: Owner) -> list[nn.Module]:
        """Returns the modules around a parameter, from its own outwards."""
        path = owner.name.split(".")
        return [self._modules[".".join(path[:depth])] for depth in reversed(range(len(path)))]

    def accelerate_loader_of(self, owner: Owner) -> nn.Module | None:
        """Returns the module in whose forward accelerate puts a new parameter in the place of this one, if any."""
        place = self._places.get(owner.module)
        return None if place is None else place.loader

    def loader_of(self, owner: Owner) -> nn.Module | None:
        """Returns the module whose forward loads the parameter, or None if it moves only with the whole model."""
        if id(owner.parameter) in self._groups:
            return next(filter(loads_weights, self._enclosing(owner)), None)
        return self.accelerate_loader_of(owner)

    def execution_device(self, owner: Owner) -> torch.device:
        if groups := self._groups.get(id(owner.parameter)):
            return torch.device(groups[0].onload_device)
        devices = map(_accelerate.execution_device, self._enclosing(owner))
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
        """Returns the parameter's values, wherever they rest."""
        parameter = owner.parameter
        if place := self._place_of(owner):
            return _accelerate.read_offloaded(place.hook, place.name).detach().to(parameter.dtype)
        for group in self._groups.get(id(parameter), ()):
            if _diffusers.is_on_disk(group):
                return (self._unsaved.get(group) or _diffusers.read_from_disk(group))[parameter]
            return _diffusers.host_copies(group).get(parameter, parameter).detach()
        return parameter.detach()

    def loaded(self, owner: Owner) -> Tensor:
        """Returns the parameter's values, and brings those that accelerate keeps to the device where they run."""
        loader = self.accelerate_loader_of(owner)
        return self.read(owner) if loader is None else self.read(owner).to(_accelerate.execution_device(loader))

    def state_dict(self) -> dict[str, Any]:
        """Returns the model's state dict, with what is offloaded in the place of its placeholders."""
        state = self._model.state_dict()
        for module_name, module in self._model.named_modules(remove_duplicate=False):
            for attribute in (*own_parameters(module), *own_buffers(module)):
                owner = Owner(module, module_name, attribute)
                place, placeholder = self._place_of(owner), state.get(owner.name)
                if place and isinstance(placeholder, Tensor) and placeholder.is_meta:
                    state[owner.name] = _accelerate.read_offloaded(place.hook, place.name).to("cpu", placeholder.dtype)
        for name, source in self.ties().items():
            if name in state and source in state:
                state[name] = state[source]
        return state

    def ties(self) -> dict[str, str]:
        """Maps each tied parameter of an offloaded model to one name that stands for its whole tie."""
        if not self._places:
            return {}
        groups = owners_by_parameter(self._model)
        owners = {owner.name: owner for each in groups for owner in each}
        pairs = [(each[0].name, owner.name) for each in groups for owner in each[1:]]
        first_names: dict[Any, str] = {}
        for name, owner in owners.items():
            if place := self._place_of(owner):
                pairs.append((name, first_names.setdefault(_accelerate.address(place.hook, place.name), name)))
        for prefix, module in self._model.named_modules():  # its store may have a copy for each name
            for names in vars(module).get(TIES, {}).items():
                first, second = (owners.get(f"{prefix}.{name}" if prefix else name) for name in names)
                if first and second and first.parameter is not second.parameter and self._are_copies(first, second):
                    pairs.append((first.name, second.name))
        return _representatives(pairs)

    def _are_copies(self, first: Owner, second: Owner) -> bool:
        if first.module not in self._places and second.module not in self._places:
            return False
        one, other = self.read(first).cpu(), self.read(second).cpu()
        return type(one) is type(other) and torch.equal(one, other)

    def replace(self, owners: list[Owner], value: Tensor, requires_grad: bool) -> list[Owner]:
        """Gives a new parameter, of any tensor type, to the owners that accelerate serves. Returns the others."""
        places = {owner: place for owner in owners if (place := self._place_of(owner))}
        if len(owners) > 1 and self._places:
            _accelerate.forget_ties(next(iter(self._places.values())).hook)
        if places:
            if not self._has_own_stores:
                _accelerate.copy_state_dicts(self._model)
                self._has_own_stores = True
            folders = (_accelerate.offload_folder(place.hook, place.name) for place in places.values())
            folder = next(filter(None, folders), None)
            stored = value.cpu() if folder is None else _mapped_from_disk(value.cpu(), folder)
            placeholder = nn.Parameter(value.to("meta"), requires_grad=requires_grad)
            for owner, place in places.items():
                _accelerate.replace_offloaded(place.hook, place.name, stored)
                own_parameters(owner.module)[owner.attribute] = placeholder
        return [owner for owner in owners if owner not in places]

    def write(self, owners: list[Owner], value: Tensor, in_place: bool = False) -> None:
        """Gives a parameter new values. It stays the same object, since hooks and optimizers refer to it.

        Args:
            in_place: keeps the addresses of what is on an accelerator, which a CUDA graph may have recorded.
                Memory that other tensors use too is left to them.
        """
        for owner in owners:
            if place := self._place_of(owner):
                _accelerate.write_offloaded(place.hook, place.name, value := value.cpu())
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


def _groups_in(model: nn.Module) -> list:
    return list(dict.fromkeys(filter(None, map(_diffusers.offload_group, model.modules()))))


def _representatives(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Maps names that the pairs connect, however indirectly, to one of them."""
    groups: dict[str, list[str]] = {}
    for first, second in pairs:
        kept, joining = groups.setdefault(first, [first]), groups.setdefault(second, [second])
        if kept is not joining:
            kept, joining = sorted((kept, joining), key=len, reverse=True)
            kept += joining
            groups.update(dict.fromkeys(joining, kept))
    return {name: group[0] for name, group in groups.items() if len(group) > 1}


def _mapped_from_disk(value: Tensor, folder: str) -> Tensor:
    """Moves a value to a new file and maps it, since accelerate may be reading the user's own checkpoint.

    It loses its name at once, so the system frees it with the tensor, also if the process is killed.
    """
    data = value._qdata.view(torch.uint8) if isinstance(value, Float8Tensor) else value
    with tempfile.TemporaryDirectory(prefix="float8-", dir=folder, ignore_cleanup_errors=True) as own_folder:
        safetensors.torch.save_file({"data": data.contiguous()}, file := Path(own_folder, "weight.safetensors"))
        data = safetensors.torch.load_file(file)["data"]
    if not isinstance(value, Float8Tensor):
        return data
    return wrap(data.view(value._qdata.dtype), value._scale, value._input_scale, value._layout)


def _can_be_overwritten(parameter: Tensor, value: Tensor) -> bool:
    if isinstance(parameter, Float8Tensor):
        return has_same_storage(parameter, value) and not any(map(_is_shared, (parameter._qdata, parameter._scale)))
    return not _is_shared(parameter)


def _is_shared(tensor: Tensor) -> bool:
    """Tells whether anything uses its memory besides the tensor, the base that it keeps alive, and the asking."""
    return _torch.storage_use_count(tensor.untyped_storage()) > 2 + _torch.is_view(tensor)
