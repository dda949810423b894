"""The models in a diffusers pipeline, and which of them are worth quantizing."""

import re
from typing import Any

from torch import nn

from float8._compat.classes import is_a

# T5-XXL and language models are above this. CLIP is below it: it has little to save, and steers the whole image.
LARGE_TEXT_ENCODER = 10**9  # parameters


def is_pipeline(candidate: Any) -> bool:
    return is_a(candidate, "DiffusionPipeline") or is_a(candidate, "ModularPipeline")


def models_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: each for name, each in pipeline.components.items() if isinstance(each, nn.Module)}


def is_denoiser(component: str) -> bool:
    return re.search("transformer|unet", component) is not None


def is_worth_quantizing(component: str, parameter_count: int) -> bool:
    is_large_text_encoder = component.startswith("text_encoder") and parameter_count >= LARGE_TEXT_ENCODER
    return is_denoiser(component) or "controlnet" in component or is_large_text_encoder


def worth_quantizing(pipeline: Any) -> nn.ModuleDict:
    models = models_of(pipeline)
    sizes = {name: sum(parameter.numel() for parameter in model.parameters()) for name, model in models.items()}
    if not (chosen := {name: model for name, model in models.items() if is_worth_quantizing(name, sizes[name])}):
        advice = f"pass one of {list(models)}" if models else "load its components first"
        raise ValueError(f"the pipeline has no transformer, UNet or large text encoder; {advice}")
    return nn.ModuleDict(chosen)
