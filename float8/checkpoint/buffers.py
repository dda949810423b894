"""Computes what no checkpoint holds, such as rotary frequencies, for a model that was built on the meta device."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from float8._compat import _torch
from float8._compat._torch import own_buffers, own_children, own_parameters
from float8._compat._transformers import INITIALIZE
from float8._compat.classes import is_a
from float8.metadata import some


def computed_buffers(model: nn.Module, loaded: Collection[int]) -> dict[int, Tensor]:
    """Returns values, by id, for the meta buffers that are not `loaded`. It raises unless it can compute them all."""
    values, lacking = {}, []
    for prefix, module in model.named_modules():
        own = module.named_buffers(recurse=False, remove_duplicate=False)
        buffers = {name: buffer for name, buffer in own if buffer.is_meta and id(buffer) not in loaded}
        # Whatever comes out the same from different beginnings was really set, and not at random.
        first, second = (_initialized(model, prefix, buffers, fill) if buffers else {} for fill in (0, 1))
        for name, buffer in buffers.items():
            if not first[name].is_meta and first[name].shape == buffer.shape and torch.equal(first[name], second[name]):
                values[id(buffer)] = first[name]
            else:
                lacking.append(f"{prefix}.{name}".lstrip("."))
        for name, value in vars(module).items():
            is_derived = f"{name}_g" in own_parameters(module) or f"{name}_orig" in own_parameters(module)  # by a hook
            if isinstance(value, Tensor) and value.is_meta and not is_derived:
                lacking.append(f"{prefix}.{name}".lstrip("."))
    if lacking:
        raise ValueError(
            f"{some(lacking)} would stay on the meta device: the checkpoint holds no value, and the module's "
            "reset_parameters sets none. Create such tensors with an explicit device, or assign them before load_"
        )
    return values


def _initialized(model: nn.Module, prefix: str, buffers: dict[str, Tensor], fill: int) -> dict[str, Any]:
    """Runs the model's own initialization on a stand-in for the module, whose other tensors are all on meta."""
    stand_in = _detached(model.get_submodule(prefix))
    own_buffers(stand_in).update(
        {name: torch.full_like(buffer, fill, device="cpu") for name, buffer in buffers.items()}
    )
    parts = prefix.split(".") if prefix else []
    ancestors = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    owner: Any = next((each for each in ancestors if is_a(each, "PreTrainedModel")), None)
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(fill)
        if owner is not None:
            getattr(owner, INITIALIZE)(stand_in)
        elif callable(reset := getattr(stand_in, "reset_parameters", None)):
            reset()
    return own_buffers(stand_in)


def _detached(module: nn.Module) -> nn.Module:
    def blank(tensor: Any) -> Any:
        return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    parameters = {name: p if p is None else nn.Parameter(blank(p), False) for name, p in own_parameters(module).items()}
    buffers = {name: blank(buffer) for name, buffer in own_buffers(module).items()}
    children = {name: child if child is None else _detached(child) for name, child in own_children(module).items()}
    return _torch.copy_with(module, parameters, buffers, children)
