"""What `set_loras` leaves on a model's modules. It goes along when the model is copied, moved or wrapped."""

from typing import Any

from torch import nn

SET_LORAS = "_float8_set_loras"


def loras_of(module: nn.Module) -> dict[str, Any]:
    """Maps each of the module's own parameters that has LoRAs to the record of how they are applied."""
    return vars(module).get(SET_LORAS, {})


def refuse_set_loras(model: nn.Module, action: str) -> None:
    """Stops an action that replaces or saves weights, and would take set LoRAs for a part of the base or lose them."""
    if any(loras_of(module) for module in model.modules()):
        raise ValueError(
            f"the model has LoRAs set. Take them off with set_loras(model, []) before {action}. "
            "apply_lora_ then merges them for good"
        )
