"""`set_loras`: LoRAs that can be changed and taken off again, because the base is kept."""

import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from float8.lora.on_load import MergingForward
from float8.lora.plan import Loras, Plan, Target, plan_merges
from float8.lora.weight_merge import WeightMerge, checksum
from float8.model._diffusers import FUSED_PROJECTIONS
from float8.model.metadata import some
from float8.model.offload import WeightStore
from float8.model.selection import Owner, owners_by_parameter
from float8.model.set_loras_state import BASES, MERGING_FORWARD
from float8.tensor import Float8Tensor


class Base(NamedTuple):
    values: Tensor  # on the host
    merged_checksum: Tensor  # shows whether anything has written to the parameter since


def set_loras(model_or_pipeline: Any, loras: Loras, *, seed: int = 0, strict: bool = True) -> list[str]:
    """Makes these the LoRAs of a model or a diffusers pipeline. Returns the names of the parameters that they change.

    The weights that run have the bytes that `apply_lora_` would give, but the base is kept on the host. Each call
    starts from it, and `[]` restores it. Offloaded fp8 weights are merged on each load, and all others now. The
    arguments are those of `apply_lora_`, and a fault leaves the earlier LoRAs in place.
    """
    plans = plan_merges(model_or_pipeline, loras, strict)
    for plan in plans:
        with torch.inference_mode(False), torch.no_grad(), plan.store:
            _set(plan, seed)
    return [name for plan in plans for name in plan.names]


def _set(plan: Plan, seed: int) -> None:
    store, tied = plan.store, owners_by_parameter(plan.model)
    _find_bases_of_fused(plan.model, store)
    if overwritten := [owners[0] for owners in tied if _is_overwritten(owners[0], store)]:
        warnings.warn(
            f"{some([owner.name for owner in overwritten])} changed while LoRAs were set. What they hold now is their "
            "base, with whatever is left of those LoRAs",
            stacklevel=3,
        )
        for owner in overwritten:
            del _bases(owner)[owner.attribute]
    for module in plan.model.modules():
        if (forward := vars(module).get(MERGING_FORWARD)) is not None:
            forward.clear()

    for owners in tied:
        target = plan.targets.get(id(owners[0].parameter))
        if target is None or not any(update.strength for update in target.updates):
            _restore(owners, store)
            continue
        merge = WeightMerge(target, seed, store.execution_device(owners[0]))
        loaders = [store.loader_of(owner) for owner in owners]
        # Only this kind has a kernel that is fast enough for every load.
        if merge.is_low_rank and isinstance(owners[0].parameter, Float8Tensor) and None not in loaders:
            _restore(owners, store)
            for owner, loader in zip(owners, loaders, strict=True):
                MergingForward.of(loader).merges[owner] = merge  # type: ignore[arg-type]
        else:
            _merge_now(target, merge, store)


def _bases(owner: Owner) -> dict[str, Base]:
    return vars(owner.module).get(BASES, {})


def _find_bases_of_fused(model: nn.Module, store: WeightStore) -> None:
    """Projections that were fused while LoRAs were set are copies of merged weights."""
    for name, attention in model.named_modules():
        layers = dict(attention.named_children())
        for (fused, parts), attribute in itertools.product(FUSED_PROJECTIONS.items(), ("weight", "bias")):
            if not layers.keys() >= {fused, *parts}:
                continue
            whole, *owners = (Owner(layers[each], f"{name}.{each}".lstrip("."), attribute) for each in (fused, *parts))
            if attribute not in _bases(whole) and any(attribute in _bases(owner) for owner in owners):
                values = torch.cat([_base_of(owner, store).cpu() for owner in owners])
                _keep(whole, Base(values, _checksum(store.read(whole))))


def _base_of(owner: Owner, store: WeightStore) -> Tensor:
    kept = _bases(owner).get(owner.attribute)
    return store.read(owner) if kept is None else kept.values.to(owner.parameter.dtype)


def _keep(owner: Owner, base: Base) -> None:
    vars(owner.module).setdefault(BASES, {})[owner.attribute] = base


def _checksum(values: Tensor) -> Tensor:
    """Of the scales too, since `mul_` changes only those."""
    scales = values.scale.view(torch.int32).sum() if isinstance(values, Float8Tensor) else 0
    return checksum(values) + scales


def _is_overwritten(owner: Owner, store: WeightStore) -> bool:
    if (base := _bases(owner).get(owner.attribute)) is None:
        return False
    current = store.read(owner)
    if (type(current), current.shape) != (type(base.values), base.values.shape):
        return True
    is_comparable = isinstance(current, Float8Tensor) or current.dtype == base.values.dtype  # a cast is no new weight
    return is_comparable and _checksum(current).item() != base.merged_checksum.item()


def _merge_now(target: Target, merge: WeightMerge, store: WeightStore) -> None:
    owner = target.owners[0]
    source = _base_of(owner, store)
    merged = merge(source.to(store.execution_device(owner)))
    base = Base(source.cpu(), _checksum(merged))
    store.write(target.owners, merged, in_place=True)
    _keep(owner, base)


def _restore(owners: list[Owner], store: WeightStore) -> None:
    owner = owners[0]
    if owner.attribute in _bases(owner):
        store.write(owners, _base_of(owner, store), in_place=True)
        del _bases(owner)[owner.attribute]
