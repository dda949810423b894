"""diffusers' `fuse_qkv_projections` joins q, k and v into a new dense layer. That layer has to be fp8 like its parts.

torch has a hook for each module that is added to another, which is how the new layer is found.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from float8._compat._diffusers import FUSED_PROJECTIONS
from float8._compat._torch import own_children
from float8.lora.kept_base import KeptBase, record_loras
from float8.lora.on_load import MergedOnLoad
from float8.lora.plan import Target
from float8.lora.weight_merge import WeightMerge
from float8.model.selection import Owner
from float8.model.set_loras_state import loras_of
from float8.tensor import Float8Tensor
from float8.tensor.wrapper import FUNCTIONS, handles

# New fused layers, into whose dense weight diffusers is about to copy fp8 data.
_unfilled: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _on_registering(attention: nn.Module, name: str, fused: nn.Module | None) -> None:
    if name not in FUSED_PROJECTIONS or not isinstance(fused, nn.Linear) or not hasattr(attention, "fuse_projections"):
        return
    parts = [part for each in FUSED_PROJECTIONS[name] if (part := own_children(attention).get(each)) is not None]
    if len(parts) < len(FUSED_PROJECTIONS[name]):
        return
    parts = [own_children(part).get("base_layer") or part for part in parts]  # PEFT may have wrapped them
    if any(isinstance(record, MergedOnLoad) for part in parts for record in loras_of(part).values()):
        raise ValueError(
            "offloaded weights get their LoRAs as they are loaded, so fusing them would lose those. "
            "Fuse projections before offloading"
        )
    for attribute in ("weight", "bias"):
        if any(attribute in loras_of(part) for part in parts):
            _inherit_loras(Owner(fused, name, attribute), [Owner(part, "", attribute) for part in parts])
    if not fused.weight.is_meta and all(isinstance(part.weight, Float8Tensor) for part in parts):
        _unfilled.add(fused)


def _inherit_loras(fused: Owner, parts: list[Owner]) -> None:
    """Gives the fused layer its parts' bases, since it is about to get copies of their merged weights."""
    bases, updates, first_row, name = [], [], 0, ""
    for part in parts:
        base: Tensor | None = part.parameter.detach()
        if (kept := loras_of(part.module).get(part.attribute)) is not None:
            base = kept.latest(base)
            updates += [update._replace(first_row=first_row + update.first_row) for update in kept.merge.updates]
            name = ".".join([*kept.name.split(".")[:-2], fused.name])
        if base is None:
            raise ValueError(f"{name} would be fused from weights that changed while LoRAs were set")
        bases.append(base.cpu())
        first_row += len(base)
    merge = WeightMerge(Target([fused], updates), 0, torch.device("cpu"))
    merged = torch.cat([part.parameter.detach() for part in parts])
    record_loras(fused.module, fused.attribute, KeptBase(name, merge, torch.cat(bases), merged))


@handles(FUNCTIONS, Tensor.copy_)
def _fill_in_fp8(target: Tensor, source: Any = None, *args: Any, **kwargs: Any) -> Any:
    if type(target) is nn.Parameter and isinstance(source, Float8Tensor) and not torch.compiler.is_compiling():
        for layer in [layer for layer in _unfilled if layer.weight is target and source.shape == target.shape]:
            _unfilled.discard(layer)
            layer.weight = nn.Parameter(source.detach().clone(), requires_grad=False)
            return layer.weight
    return NotImplemented


nn.modules.module.register_module_module_registration_hook(_on_registering)
