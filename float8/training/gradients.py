"""Chooses the precision of the backward products of a model's fp8 weights."""

from typing import Literal

from torch import nn

from float8._compat import _accelerate
from float8._compat._torch import is_managed_by_fsdp, local_part
from float8._compat.classes import is_a
from float8.offload.weight_store import refuse_weights_kept_by_hooks
from float8.tensor import Float8Tensor


def set_gradients(model: nn.Module, precision: Literal["fp8"] | None) -> None:
    """Makes the backward products of the model's fp8 weights run in fp8, or with None in the input's dtype again.

    That covers the input's gradient, and the weight's if it requires one. The forward pass does not change. The setting
    follows the weights through moves, writes, copies and sharding, and is never saved with them.

    Args:
        model: a module with fp8 weights, or a part of one.
        precision: "fp8" or None.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"set_gradients takes an nn.Module, not a {type(model).__name__}")
    if precision not in ("fp8", None):
        raise ValueError(f"precision must be 'fp8' or None, not {precision!r}")
    for module in model.modules():
        if is_a(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]  # A gathered weight gets its setting from the shards.
    parameters = {name: each for name, each in model.named_parameters() if type(local_part(each)) is Float8Tensor}
    is_on = precision is not None
    if is_on and not parameters:
        raise ValueError(
            "the model has no fp8 weight that takes part in a product, so set_gradients has nothing to change. "
            "Call float8.quantize_(model) first"
        )
    changing = {name for name, each in parameters.items() if local_part(each)._layout.fp8_gradients != is_on}
    for name, parameter in parameters.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        if is_on and _is_tensor_parallel(owner, parameter):
            raise ValueError(
                f"{name} is a DTensor outside FSDP, as in tensor parallelism, so it cannot have fp8 gradients"
            )
        if name in changing:
            _refuse_stand_in(model, name, parameter)
    if changing:
        refuse_weights_kept_by_hooks(model, "set_gradients")
    for parameter in parameters.values():
        local_part(parameter)._set_fp8_gradients(is_on)


def _is_tensor_parallel(owner: nn.Module, parameter: nn.Parameter) -> bool:
    """Tells whether the parameter is still a DTensor in its products, which then never see the fp8 weight in it."""
    placements = getattr(parameter, "placements", ())
    if is_managed_by_fsdp(owner):
        return sum(not placement.is_replicate() for placement in placements) > 1
    return bool(placements)


def _refuse_stand_in(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Raises for a parameter that stands in for a weight which is kept elsewhere, and would bring its setting back."""
    if parameter.is_meta and any(map(_accelerate.offload_hook, model.modules())):
        raise ValueError(
            f"{name} is offloaded by accelerate, whose hooks replace it on each pass, so its setting cannot change. "
            "Call set_gradients on the layers that stay on their device"
        )
    if is_managed_by_fsdp(model) and not is_a(model, "FSDPModule") and local_part(parameter) is parameter:
        raise ValueError(
            f"{name} is a copy that FSDP has gathered, so its setting would not last. Call reshard() on the module "
            "that was given to fully_shard first"
        )
