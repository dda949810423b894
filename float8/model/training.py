"""Which parts of a model with fp8 weights are meant to train."""

import re
from collections.abc import Mapping

from torch import nn

from float8._compat._torch import local_part
from float8._compat.classes import is_a
from float8.tensor import Float8Tensor

_NUMBERED_BLOCK = re.compile(r".*?\.\d+(?=\.)")


def modules_under_adapters(model: nn.Module) -> set[nn.Module]:
    """Returns all modules of each model to which PEFT has added an adapter. PEFT saves none of their own weights."""
    if vars(model).get("peft_config") or is_a(model, "PeftModel"):
        has_adapter = is_a(model, "PeftModel") or any(is_a(module, "BaseTunerLayer") for module in model.modules())
        return set(model.modules()) if has_adapter else set()  # a merged model may have kept its config
    return {module for child in model.children() for module in modules_under_adapters(child)}


def check_trainable(children: Mapping[str, nn.Module | None]) -> None:
    """Takes a model's children, and refuses what looks like a full fine-tune but would pass the fp8 weights by."""
    modules = [
        each for name, child in children.items() if child is not None for each in child.named_modules(prefix=name)
    ]
    parameters = [
        (name, module, parameter) for name, module in modules for parameter in module.parameters(recurse=False)
    ]
    fp8 = [(name, each) for name, _, each in parameters if isinstance(local_part(each), Float8Tensor)]
    training = [(name, module) for name, module, parameter in parameters if parameter.requires_grad]
    has_adapter = any(is_a(module, "BaseTunerLayer") for _, module in modules)
    has_adapter |= any("lora" in name.lower() for name, _ in training)
    if not fp8 or not training or has_adapter or any(weight.requires_grad for _, weight in fp8):
        return
    # Whoever has frozen the blocks, to train a head or new embeddings, has made a choice.
    frozen_blocks = {_block_of(name) for name, _ in fp8} - {None}
    trains_norms = any(
        "Norm" in type(module).__name__ and _block_of(name) in frozen_blocks for name, module in training
    )
    if trains_norms or len(training) + len(fp8) == len(parameters):
        raise ValueError(
            f"the model's {len(fp8)} fp8 weights are frozen and it has no adapter, so Trainer would train only what is "
            "dense, such as norms and embeddings. Add an adapter with peft.get_peft_model, train the fp8 weights "
            "with model.requires_grad_(True) and float8.AdamW, or make them dense with float8.dequantize_(model). "
            "To train only a head, or only to evaluate, freeze the rest with "
            "model.base_model.requires_grad_(False)"
        )


def _block_of(module_name: str) -> str | None:
    found = _NUMBERED_BLOCK.match(f".{module_name}.")
    return found.group() if found else None
