"""Which of a checkpoint's tensors `quantize_` would choose, found without loading the model."""

import re

from torch import nn

from float8.checkpoint.architecture import NoModel, meta_model
from float8.checkpoint.formats.scale_keys import EMBEDDING, is_weight
from float8.checkpoint.lazy_tensors import Checkpoint, swapped
from float8.model._transformers import destinations
from float8.model.selection import _ATTENTION_WEIGHTS, _HEAD_NAMES, _ROUTER_NAMES, is_a, quantized_bytes, select_weights
from float8.recipe import DENSE_DTYPES, Recipe


def choose(checkpoint: Checkpoint, recipe: Recipe) -> tuple[dict[str, bool], str]:
    """Whether the model holds each chosen key as [..., in, out]; and how they were chosen, for the user."""
    try:
        model = meta_model(checkpoint.config)
        chosen, method = _by_model(checkpoint, model, recipe), f"as quantize_ chooses them in {type(model).__name__}"
    except NoModel as reason:
        chosen, method = _by_name(checkpoint), f"by their names and shapes, since {reason}"

    def shrinks(name: str) -> bool:
        entry = checkpoint.entries[name]
        if entry.recipe is not None or entry.dtype not in DENSE_DTYPES or len(entry.shape) not in (2, 3):
            return False
        return quantized_bytes(swapped(entry.shape) if chosen[name] else entry.shape, recipe) < entry.meta().nbytes

    chosen = {name: transposed for name, transposed in chosen.items() if shrinks(name)}
    holders = {name: checkpoint.ties.get(name, name) for name in checkpoint.entries}
    held_back = {holder for name, holder in holders.items() if name not in chosen}  # a tie goes as a whole
    return {name: transposed for name, transposed in chosen.items() if holders[name] not in held_back}, method


def _by_model(checkpoint: Checkpoint, model: nn.Module, recipe: Recipe) -> dict[str, bool]:
    weights = {owner.name: weight for weight in select_weights(model, recipe) for owner in weight.owners}
    chosen, matched = {}, False
    renamed = destinations(checkpoint.entries, model) if is_a(model, "PreTrainedModel") else {}
    for key in checkpoint.entries:
        name = renamed[key].parameter if renamed else key
        matched = matched or name in weights
        if name in weights and not weights[name].skipped:
            shape, wanted = checkpoint.entries[key].shape, tuple(weights[name].owners[0].parameter.shape)
            # Experts that are stored one by one are Linear layers. Others may be turned as they are loaded.
            is_turned = len(shape) > 1 and shape != wanted and swapped(shape) == wanted
            chosen[key] = len(shape) == len(wanted) and weights[name].transposed != is_turned
    if not matched:
        raise NoModel(f"its keys are not those of a {type(model).__name__}")
    return chosen


def _by_name(checkpoint: Checkpoint) -> dict[str, bool]:
    """Matrices named like a Linear's or attention's, except embeddings, heads, routers and adapters.

    Stacked experts are left alone: only the model knows which way round they are.
    """
    entries, chosen = checkpoint.entries, {}
    has_conv1d = (checkpoint.config or {}).get("model_type") in ("gpt2", "openai-gpt", "imagegpt")
    expert_blocks = {key.partition("experts")[0] for key in entries if "experts" in key}
    for key, entry in entries.items():
        *path, leaf = key.split(".")
        if len(entry.shape) != 2 or not (is_weight(key) or leaf in _ATTENTION_WEIGHTS) or EMBEDDING.search(key):
            continue
        is_head = "lm_head" in path or (len(path) == 1 and path[0] in _HEAD_NAMES)
        is_router = _ROUTER_NAMES & set(path) or key.removesuffix("gate.weight") in expert_blocks
        if not (is_head or is_router or re.search(r"(^|\.)lora_", key)):
            bias = entries.get(key.removesuffix("weight") + "bias")
            chosen[key] = has_conv1d or (bias is not None and entry.shape[1:] == bias.shape != entry.shape[:1])
    return chosen
