"""What `set_loras` leaves on a model's modules. It goes along when the model is copied, moved or wrapped."""

from torch import nn

BASES = "_float8_bases"  # by attribute, what a module's parameters were before their merge
MERGING_FORWARD = "_float8_merging_forward"  # on a module whose forward loads offloaded weights


def merges_on_load(model: nn.Module) -> bool:
    forwards = (vars(module).get(MERGING_FORWARD) for module in model.modules())
    return any(forward.merges for forward in forwards if forward is not None)


def refuse_set_loras(model: nn.Module, action: str) -> None:
    """For what replaces weights. The next `set_loras` would undo it, or take old LoRAs for a part of the base."""
    if merges_on_load(model) or any(vars(module).get(BASES) for module in model.modules()):
        raise ValueError(f"the model has LoRAs set. Take them off with set_loras(model, []) before {action}")
