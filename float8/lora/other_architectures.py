"""Names that float8 has no table for, by way of the pipeline's own converter.

diffusers' converters leave out DoRA's magnitudes and most whole differences with at most a line in the log. So they get
only plain LoRAs, and what they give back is counted.
"""

from typing import Any

import torch

from float8.lora.files import Lora
from float8.lora.layers import updates_of
from float8.names.adapters import Names


def in_diffusers_names(lora: Lora, pipeline: Any, names: Names) -> Lora:
    """Returns the same adapters under names that all match, or else `lora` itself."""
    is_plain = all({"up", "down"} == parts.keys() - {"alpha"} for parts in lora.layers.values())
    if not is_plain or lora.other_keys or not hasattr(pipeline, "lora_state_dict") or _matches(lora, names):
        return lora
    try:
        converted = Lora(pipeline.lora_state_dict(_with_unit_scales(lora)))
    except Exception:  # noqa: BLE001  # converters raise what they like. The keys are then reported as unmatched
        return lora
    is_whole = not converted.other_keys and _outputs(converted) == _outputs(lora)
    return converted if is_whole and _matches(converted, names) else lora


def _with_unit_scales(lora: Lora) -> dict[str, torch.Tensor]:
    """Folds each scale into its factors, so that it does not matter whether a converter heeds alpha."""
    tensors = {}
    for layer, parts in lora.layers.items():
        keys, scale = lora.keys[layer], updates_of(layer, parts, lora.options_of(layer))["weight"].scale
        tensors[keys["down"]] = parts["down"]
        tensors[keys["up"]] = parts["up"] if scale == 1 else parts["up"].float() * scale
        if "alpha" in parts:
            tensors[keys["alpha"]] = torch.tensor(float(len(parts["down"])))
    return tensors


def _matches(lora: Lora, names: Names) -> bool:
    return all(map(names.find, lora.layers))


def _outputs(lora: Lora) -> int:
    return sum(len(parts.get("up", ())) for parts in lora.layers.values())
