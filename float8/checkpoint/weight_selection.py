"""Finds the tensors of a checkpoint that `quantize_` would choose, without loading the model."""

import glob
import re
from collections.abc import Collection

from torch import nn

from float8._compat._transformers import destinations
from float8._compat.classes import is_a
from float8.checkpoint.architecture import NoModel, meta_model
from float8.checkpoint.formats.scale_keys import EMBEDDING, is_weight
from float8.checkpoint.lazy_tensors import Checkpoint, swapped
from float8.model.heads import is_named_like_a_head
from float8.model.selection import (
    ATTENTION_WEIGHTS,
    ROUTER_NAMES,
    is_convolution,
    is_product,
    owners_by_parameter,
    quantized_bytes,
    select_weights,
)
from float8.model.towers import towers_by_name
from float8.recipe import DENSE_DTYPES, Recipe


def choose_weights(checkpoint: Checkpoint, recipe: Recipe, included: Collection[str]) -> tuple[dict[str, bool], str]:
    """Returns the chosen keys, each with whether the model holds it transposed, and words on how they were chosen.

    Keys that are `included` are taken even if they would be left alone, with what is tied to them.
    """
    holders = {name: checkpoint.holder_of(name) for name in checkpoint.entries}
    towers = towers_by_name(checkpoint.entries)
    wanted = {holders[name] for name in included if not (name in towers and EMBEDDING.search(name))}
    included = {name for name, holder in holders.items() if holder in wanted}
    try:
        model = meta_model(checkpoint.config)
        chosen = _by_model(checkpoint, model, recipe, included)
        method = f"as quantize_ chooses them in {type(model).__name__}"
    except NoModel as reason:
        chosen, method = _by_name(checkpoint, included, towers), f"by their names and shapes, since {reason}"

    def shrinks(name: str) -> bool:
        entry = checkpoint.entries[name]
        if entry.recipe is not None or entry.dtype not in DENSE_DTYPES or len(entry.shape) not in (2, 3):
            return False
        return quantized_bytes(swapped(entry.shape) if chosen[name] else entry.shape, recipe) < entry.meta().nbytes

    chosen = {name: transposed for name, transposed in chosen.items() if shrinks(name)}
    held_back = {holder for name, holder in holders.items() if name not in chosen}  # a tie goes as a whole
    return {name: transposed for name, transposed in chosen.items() if holders[name] not in held_back}, method


def with_unstored_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Maps each key to itself, and a tied head that transformers leaves out of its files to the embedding's key."""
    names = {key: key for key in checkpoint.entries}
    try:
        model = meta_model(checkpoint.config)
    except NoModel:
        embedding = next((key for key in names if key.endswith("embed_tokens.weight")), None)
        is_tied = (checkpoint.config or {}).get("tie_word_embeddings")
        return {"lm_head.weight": embedding} | names if embedding and is_tied else names
    if not (tied := getattr(model, "all_tied_weights_keys", None)):
        return names
    keys = {destination.parameter: key for key, destination in destinations(names, model).items()}
    return {alias: keys[name] for alias, name in tied.items() if name in keys} | names


def _by_model(checkpoint: Checkpoint, model: nn.Module, recipe: Recipe, included: Collection[str]) -> dict[str, bool]:
    renamed = destinations(checkpoint.entries, model) if is_a(model, "PreTrainedModel") else {}
    names = {key: renamed[key].parameter if renamed else key for key in checkpoint.entries}
    included_names = {names[key] for key in included}
    overrides = {
        glob.escape(owner.name): recipe
        for owners in owners_by_parameter(model)
        for owner in owners
        if owner.name in included_names and is_product(model, owner) and not is_convolution(owner)
    }
    weights = {owner.name: each for each in select_weights(model, recipe, overrides=overrides) for owner in each.owners}
    chosen, matched = {}, False
    for key, name in names.items():
        matched = matched or name in weights
        if name in weights and not weights[name].skipped:
            shape, wanted = checkpoint.entries[key].shape, tuple(weights[name].owners[0].parameter.shape)
            # Experts that are stored one by one are Linear layers. Others may be turned as they are loaded.
            is_turned = len(shape) > 1 and shape != wanted and swapped(shape) == wanted
            chosen[key] = len(shape) == len(wanted) and weights[name].transposed != is_turned
    if not matched:
        raise NoModel(f"its keys are not those of a {type(model).__name__}")
    return chosen


def _by_name(checkpoint: Checkpoint, included: Collection[str], towers: Collection[str]) -> dict[str, bool]:
    """Chooses the matrices of Linear layers and attention, except embeddings, heads, routers, towers and adapters.

    Stacked experts are left alone: only the model knows which way round they are.
    """
    entries, chosen = checkpoint.entries, {}
    has_conv1d = (checkpoint.config or {}).get("model_type") in ("gpt2", "openai-gpt", "imagegpt")
    expert_blocks = {key.partition("experts")[0] for key in entries if "experts" in key}
    for key, entry in entries.items():
        *path, leaf = key.split(".")
        if len(entry.shape) == 2 and key in included and EMBEDDING.search(key):
            chosen[key] = False
        if len(entry.shape) != 2 or not (is_weight(key) or leaf in ATTENTION_WEIGHTS) or EMBEDDING.search(key):
            continue
        is_head = is_named_like_a_head(path)
        is_router = ROUTER_NAMES & set(path) or key.removesuffix("gate.weight") in expert_blocks
        if key in included or not (is_head or is_router or key in towers or re.search(r"(^|\.)lora_", key)):
            bias = entries.get(key.removesuffix("weight") + "bias")
            is_conv1d = has_conv1d and not is_head
            chosen[key] = is_conv1d or (bias is not None and entry.shape[1:] == bias.shape != entry.shape[:1])
    return chosen
