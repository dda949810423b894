"""What each denoiser's own code calls diffusers' layers, and so ComfyUI's files and most LoRAs do.

diffusers' converters go only from a whole original checkpoint to their own names. These tables also go back.
"""

from collections.abc import Collection
from typing import Any

from float8.names.denoisers import audio, flux, hunyuan, images, stable_diffusion, video, wan
from float8.names.tables import Architecture

_FAMILIES = (audio, flux, hunyuan, images, stable_diffusion, video, wan)
DENOISERS = {name: architecture for family in _FAMILIES for name, architecture in family.ARCHITECTURES.items()}


def architecture_of(model: Any, keys: Collection[str]) -> Architecture | None:
    found = next((DENOISERS[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in DENOISERS), None)
    return found(keys, model.config) if callable(found) else found
