"""PEFT trains the layers in `modules_to_save` in full, on copies. Those must be dense.

Its wrapper keeps the copies in a ModuleDict, and torch has a hook for each module that is added to another.
"""

from torch import nn

from float8._compat._torch import local_part, own_children
from float8._compat.classes import is_a
from float8.model.conversion import AFTER_QUANTIZING, dequantize_
from float8.tensor import Float8Tensor

_HOLDS_COPIES = "_float8_holds_trained_copies"  # an attribute of that ModuleDict


def _on_registering(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is None:
        return
    if name == "modules_to_save" and is_a(parent, "ModulesToSaveWrapper"):
        vars(module)[_HOLDS_COPIES] = True
    elif _HOLDS_COPIES in vars(parent) and _has_fp8_weights(module):
        dequantize_(module)


def _has_fp8_weights(module: nn.Module) -> bool:
    return any(isinstance(local_part(parameter), Float8Tensor) for parameter in module.parameters())


def _mark_earlier_wrappers(model: nn.Module) -> None:
    """Marks the wrappers that were made before float8 was imported, since they may still gain adapters."""
    for module in model.modules():
        if (copies := own_children(module).get("modules_to_save")) is not None:
            _on_registering(module, "modules_to_save", copies)


nn.modules.module.register_module_module_registration_hook(_on_registering)
AFTER_QUANTIZING.append(_mark_earlier_wrappers)
