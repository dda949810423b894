"""The weights that accelerate keeps on the CPU or the disk, as for a `device_map`, and loads for each forward.

The model holds only placeholders for them, on the meta device. accelerate makes those anew after each forward, so they
tell neither values nor ties.
"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from float8._compat import _accelerate
from float8._compat._torch import own_buffers, own_parameters
from float8._compat._transformers import TIES
from float8.model.selection import Owner, owners_by_parameter, require_module
from float8.tensor import Float8Tensor
from float8.tensor.base import wrap


class _Place(NamedTuple):
    loader: nn.Module  # whose forward loads the tensor
    hook: Any
    name: str  # of the tensor, in that module


class Dispatched:
    """Reads a model's parameters, offloaded or not, and replaces those that are."""

    def __init__(self, model: nn.Module) -> None:
        require_module(model)
        self._model, self._has_own_stores = model, False
        self._places: dict[nn.Module, _Place] = {}  # of each module that holds placeholders
        for loader in model.modules():
            if hook := _accelerate.offload_hook(loader):
                for name, module in _accelerate.loaded_modules(hook, loader):
                    self._places[module] = _Place(loader, hook, f"{name}." if name else "")

    def _place_of(self, owner: Owner) -> _Place | None:
        place = self._places.get(owner.module)
        return place and place._replace(name=place.name + owner.attribute)

    def loader_of(self, owner: Owner) -> nn.Module | None:
        """Returns the module whose forward loads the parameter, or None if it is not offloaded."""
        place = self._places.get(owner.module)
        return None if place is None else place.loader

    def stored(self, owner: Owner) -> Tensor:
        """Returns the parameter's values, wherever they rest."""
        if (place := self._place_of(owner)) is None:
            return owner.parameter.detach()
        return _accelerate.read_offloaded(place.hook, place.name).detach().to(owner.parameter.dtype)

    def loaded(self, owner: Owner) -> Tensor:
        """Returns the parameter's values, on the device where it runs."""
        loader = self.loader_of(owner)
        return self.stored(owner) if loader is None else self.stored(owner).to(_accelerate.execution_device(loader))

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
        one, other = self.stored(first).cpu(), self.stored(second).cpu()
        return type(one) is type(other) and torch.equal(one, other)

    def replace(self, owners: list[Owner], value: Tensor, requires_grad: bool) -> list[Owner]:
        """Gives the offloaded ones among a parameter's owners this value, and returns the others."""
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
