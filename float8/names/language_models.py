"""What servers call a language model's layers, where transformers does not know it."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from float8._compat._transformers import destinations
from float8.model.selection import Owner, is_transposed
from float8.names.tables import Link

ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")
# Each stack of experts, and the layers of one expert that it joins.
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
STACK = re.compile(rf".+\.experts\.({'|'.join(_PROJECTIONS)})")
# vLLM builds these parts of an encoder's or a classifier's head as plain layers, and refuses a scale for them.
PLAIN_LAYER = re.compile(
    r"(.+\.)?(pooler\.dense|classifier(\.dense|\.out_proj)?|score"
    r"|(lm_)?head\.dense|predictions\.transform\.dense)\.weight"
)
# Siblings that servers join into one layer, in their order, and SGLang's name for that layer.
FUSED = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj_with_mqa",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
}


def experts_one_by_one(stacks: Iterable[str], model: Any) -> dict[str, Link]:
    """Links the key of each expert's layer to the model's stack, which is given under a file's name for it.

    Experts with biases or interleaved gates are left out, since no reader takes them one by one.
    """
    links: dict[str, Link] = {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, destination in destinations(filter(STACK.fullmatch, stacks), model).items():
        name, (experts, _, leaf) = destination.parameter, key.rpartition(".")
        if name not in parameters or parameters[name].ndim != 3 or f"{name}_bias" in parameters:
            continue
        module, _, attribute = name.rpartition(".")
        owner = Owner(model.get_submodule(module), module, attribute)
        if not getattr(owner.module, "is_concatenated", True):
            continue
        for part, layer in enumerate(layers := _PROJECTIONS[leaf]):
            link = Link((name,), part=part, parts=len(layers), is_transposed=is_transposed(owner))
            links |= {f"{experts}.{i}.{layer}.weight": link._replace(expert=i) for i in range(len(parameters[name]))}
    return links


def experts_left_by_transformers(keys: Iterable[str], model: Any) -> dict[str, Link]:
    """Links those of a file's experts that transformers has no place for."""
    examples = {match["experts"]: match[0] for match in map(ONE_EXPERT.fullmatch, keys) if match}
    found, state = destinations(examples.values(), model), model.state_dict()
    left = [experts for experts, key in examples.items() if found[key].parameter not in state]
    return experts_one_by_one([f"{experts}.{leaf}" for experts in left for leaf in _PROJECTIONS], model)


def links_in_transformers(keys: Collection[str], model: Any) -> dict[str, Link]:
    """Links a weight under any release's name for it, if transformers only moves whole runs of its rows."""
    links = experts_left_by_transformers(keys, model)
    for key, destination in destinations(set(keys) - links.keys(), model).items():
        steps, expert = destination.operations, ONE_EXPERT.fullmatch(key)
        if not steps or (steps in (["Chunk"], ["Split"]) and destination.converter.operations[0].dim == 0):
            links[key] = Link(destination.parameters)
            continue
        layers = destination.converter.source_patterns
        link = Link(destination.parameters, part=layers.index(destination.pattern), parts=len(layers))
        if expert and steps in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            links[key] = link._replace(expert=int(expert["index"]))
        elif steps == ["Concatenate"] and destination.converter.operations[0].dim == 0 and len(layers) == 2:
            links[key] = link
    return links
