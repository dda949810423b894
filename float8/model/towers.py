"""The vision and audio towers of a multimodal language model. Published FP8 checkpoints leave them dense."""

import re
from collections.abc import Iterable

from torch import nn

# With the projectors that lead from a tower to the language model, which servers build as plain layers.
_TOWER = re.compile(
    r"(\w+_)?(vision|image|video|audio|speech)_(tower|model|encoder|backbone|tokenizer|embed|project\w+|adapter)"
    r"|visual(_tokenizer)?|vpm|vqmodel|codec_model|embed_(vision|audio)"
    r"|(multi_modal_|mm_)?projector|(\w+_)?(connector|resampler|merger)|aligner|qformer|mlp1"
)
# CLIP has none of these. Its towers are all there is to quantize.
_OF_A_LANGUAGE_MODEL = {"language_model", "embed_tokens", "lm_head"}


def towers_by_name(names: Iterable[str]) -> dict[str, str]:
    """Takes the names of one model's modules or tensors. For each that lies in a tower, gives the tower's own name."""
    towers, has_language_model = {}, False
    for name in names:
        outside_blocks = re.split(r"\.\d+(?:\.|$)", name)[0].split(".")
        if tower := next(filter(_TOWER.fullmatch, outside_blocks), None):
            towers[name] = tower
        elif not _OF_A_LANGUAGE_MODEL.isdisjoint(outside_blocks):
            has_language_model = True
    return towers if has_language_model else {}


def towers_in(model: nn.Module) -> dict[int, str]:
    """Maps the id of each module in a tower of a transformers model to the tower's own name."""
    if not hasattr(type(model), "get_output_embeddings"):
        return {key: tower for child in model.children() for key, tower in towers_in(child).items()}
    modules = dict(model.named_modules())
    return {id(modules[name]): tower for name, tower in towers_by_name(modules).items()}
