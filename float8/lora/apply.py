"""`apply_lora_`: merges LoRA files into a whole model, for good."""

from typing import Any

import torch

from float8.lora.plan import Loras, plan_merges
from float8.lora.weight_merge import WeightMerge
from float8.model.set_loras_state import refuse_set_loras


def apply_lora_(model: Any, loras: Loras, *, seed: int = 0, strict: bool = True) -> list[str]:
    """Merges LoRAs into a model or a diffusers pipeline, and returns the names of the parameters that changed.

    Each weight is rounded once, and gets new storage, so a state dict taken earlier still holds the base. A key that
    matches no weight, or any other fault in a file, raises before anything changes.

    Args:
        loras: (source, strength) for each LoRA, or just one source. A source is a safetensors file, a PEFT or
            diffusers folder, or a dict of tensors. A strength is a number, or a dict from globs on module names to
            numbers. The first match counts, and a layer that no glob covers is left alone.
        seed: each weight's own seed comes from this, its name and its bytes.
        strict: False leaves out the keys that match no weight, with a warning.
    """
    plans = plan_merges(model, loras, strict)
    for plan in plans:
        if plan.targets:
            refuse_set_loras(plan.model, "apply_lora_")
    for plan in plans:
        with torch.inference_mode(False), torch.no_grad(), plan.store as store:
            for target in plan.targets.values():
                device = store.execution_device(target.owners[0])
                base = store.read(target.owners[0]).to(device)
                store.write(target.owners, WeightMerge(target, seed, device)(base))
    return [name for plan in plans for name in plan.names]
