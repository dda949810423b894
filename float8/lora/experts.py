"""Adapters that PEFT trained on parameters rather than on layers, as it does for stacked experts."""

import math

from float8.lora.files import Lora
from float8.lora.names import Layers, Meaning
from float8.lora.updates import LowRank, Update
from float8.model.selection import Owner, is_transposed


def targeted_parameter(layer: str, meaning: Meaning, layers: Layers, targets: list[str]) -> str | None:
    """PEFT wraps a module once for each of its `target_parameters`, so the last has the shortest keys."""
    module = meaning.layers[0]
    names = {attribute: f".{module}.{attribute}" for attribute in layers.parameters[module]}
    wrapped = [attribute for attribute, name in names.items() if name.endswith(tuple(f".{each}" for each in targets))]
    depth = layer.count(".base_layer")
    return wrapped[-1 - depth] if depth < len(wrapped) else None


def unstacked(update: Update, owner: Owner, name: str, lora: Lora) -> Update:
    """PEFT joins the experts' factors along the rank: those of `down` one after another, those of `up` interleaved."""
    experts, change = math.prod(owner.parameter.shape[:-2]), update.change
    if not isinstance(change, LowRank) or len(change.down) % experts:
        raise ValueError(f"{lora.name} does not hold an adapter for each of the {experts} experts of {name}")
    rank = len(change.down) // experts
    if owner.parameter.ndim == 3:
        up, down = change.up.unflatten(1, (rank, experts)).permute(2, 0, 1), change.down.unflatten(0, (experts, rank))
        is_turned = is_transposed(owner) != bool(getattr(owner.module, "is_transposed", False))  # which PEFT goes by
        change = LowRank(down.mT, up.mT) if is_turned else LowRank(up, down)
    return update._replace(change=change, scale=lora.options_of(name).scale_of(name, rank))
