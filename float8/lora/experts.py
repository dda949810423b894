"""Adapters for stacked experts, which PEFT trains on the stack itself, or once trained on each expert's layers."""

import math
import re
from typing import Any

import torch

from float8.lora.files import Lora
from float8.lora.updates import LowRank, Update
from float8.metadata import blame, get, refuse_unknown
from float8.model.selection import Owner, is_transposed
from float8.names.adapters import Layers
from float8.names.tables import Link

_GROUPED, _INTERLEAVED = "grouped_by_expert", "rank_major"


def targeted_parameter(layer: str, meaning: Link, layers: Layers, targets: list[str]) -> str | None:
    """Finds the parameter that a layer's name means. PEFT wraps once for each, so the last has the shortest keys."""
    module = meaning.names[0]
    names = {attribute: f".{module}.{attribute}" for attribute in layers.parameters[module]}
    wrapped = [attribute for attribute, name in names.items() if name.endswith(tuple(f".{each}" for each in targets))]
    depth = layer.count(".base_layer")
    return wrapped[-1 - depth] if depth < len(wrapped) else None


def unstacked(update: Update, owner: Owner, name: str, lora: Lora) -> Update:
    """Takes apart the experts' factors, which are joined along the rank."""
    experts, change, options = math.prod(owner.parameter.shape[:-2]), update.change, lora.options_of(name)
    if not isinstance(change, LowRank) or len(change.down) % experts:
        raise ValueError(f"{lora.name} does not hold an adapter for each of the {experts} experts of {name}")
    rank = len(change.down) // experts
    if owner.parameter.ndim == 3:
        with blame(lora.name, name):
            down = change.down.unflatten(0, (experts, rank))
            if _is_grouped_by_expert(options.fields, owner.attribute):
                up = change.up.unflatten(1, (experts, rank)).permute(1, 0, 2)
            else:
                up = change.up.unflatten(1, (rank, experts)).permute(2, 0, 1)
            is_turned = _gives_stored_orientation(options.fields, owner, change) == is_transposed(owner)
        change = LowRank(down.mT, up.mT) if is_turned else LowRank(up, down)
    return update._replace(change=change, scale=options.scale_of(name, rank))


def stacked(updates: dict[int, Update], experts: int) -> Update:
    """Joins the updates of single experts. Those that are absent, or have a lower rank, get zeros."""
    changes = {i: each.change for i, each in updates.items() if isinstance(each.change, LowRank) and each.is_low_rank}
    if len(changes) < len(updates):
        raise ValueError("only plain LoRAs of single experts can be merged into stacked ones")
    if max(changes) >= experts or len(shapes := {each.shape for each in changes.values()}) > 1:
        raise ValueError(f"its experts are not the model's {experts}, which all have one shape")
    (outputs, inputs), rank = shapes.pop(), max(len(each.down) for each in changes.values())
    up, down = (
        torch.zeros(experts, *shape, dtype=torch.float32, device="cpu") for shape in ((outputs, rank), (rank, inputs))
    )
    for index, change in changes.items():
        up[index, :, : len(change.down)] = change.up.float() * updates[index].scale
        down[index, : len(change.down)] = change.down
    return Update(LowRank(up, down), 1.0)


def _is_grouped_by_expert(config: dict[str, Any], attribute: str) -> bool:
    """Tells whether lora_B keeps each expert's columns together, as Unsloth once did. PEFT interleaves them."""
    record = get(config, "unsloth_fused_expert_lora", dict, {})
    own = get(get(record, "parameters", dict, {}), attribute, dict, {})
    refuse_unknown(record, ("lora_A_layout", "lora_B_layout", "parameters"))
    refuse_unknown(own, ("lora_B_layout", "num_experts"))
    if (layout := get(record, "lora_A_layout", str, _GROUPED)) != _GROUPED:
        raise ValueError(f"the lora_A_layout {layout!r} is unknown")
    layout = own.get("lora_B_layout") or record.get("lora_B_layout") or config.get("lora_B_layout")
    if layout is None and get(config, "auto_mapping", dict, {}).get("unsloth_fixed"):
        raise ValueError(
            "Unsloth trained it, and its config does not say how lora_B orders the experts. Add lora_B_layout: "
            f'"{_GROUPED}", as Unsloth had it for most models before 2026.9.6, or PEFT\'s "{_INTERLEAVED}"'
        )
    if layout not in (None, _GROUPED, _INTERLEAVED):
        raise ValueError(f"the lora_B_layout {layout!r} is unknown")
    return layout == _GROUPED


def _gives_stored_orientation(config: dict[str, Any], owner: Owner, change: LowRank) -> bool:
    """Tells whether lora_B @ lora_A is added to an expert as it is stored, or transposed. PEFT changed that twice."""
    is_marked = bool(getattr(owner.module, "is_transposed", False))
    before_0_19, in_0_19_0, since = False, is_marked, not is_marked
    version = get(config, "peft_version", str, "")
    match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?", version)
    release = tuple(map(int, match.groups()[:3])) if match else ()
    if not match:  # PEFT records it since 0.18, and other trainers may never
        candidates = {before_0_19, since}
    elif match[4] and (0, 18, 2) <= release <= (0, 19, 1):  # development versions span the changes
        candidates = {before_0_19, in_0_19_0, since}
    else:
        candidates = {before_0_19 if release < (0, 19, 0) else in_0_19_0 if release == (0, 19, 0) else since}
    if len(candidates) == 1:
        return candidates.pop()
    rows, columns = owner.parameter.shape[-2:]
    if rows == columns:
        raise ValueError(
            "these experts are square, and PEFT's releases differ in which way round they take them. "
            "Set peft_version in the adapter's config to the release that trained it"
        )
    return len(change.up) == rows
