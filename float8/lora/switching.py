"""`set_loras`: LoRAs that can be changed and taken off again, because the base is kept."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8._compat._torch import own_parameters
from float8.lora.kept_base import KeptBase, fingerprint, protect, record_loras, written_while_set
from float8.lora.on_load import MergedOnLoad
from float8.lora.plan import Loras, Plan, Target, lora_pairs, plan_merges
from float8.lora.weight_merge import WeightMerge
from float8.metadata import some
from float8.model.selection import Owner, owners_by_parameter
from float8.model.set_loras_state import loras_of
from float8.names.adapters import plain_name
from float8.offload.weight_store import WeightStore
from float8.tensor import Float8Tensor
from float8.tensor.writes import read_only_reason


class _Switch(NamedTuple):
    """A weight that has LoRAs, or is to get some."""

    owners: list[Owner]
    name: str  # from the model or pipeline that the call is for
    target: Target | None
    record: KeptBase | MergedOnLoad | None
    base: Tensor | None  # if the parameter holds a merge


def set_loras(model_or_pipeline: Any, loras: Loras, *, seed: int = 0, strict: bool = True) -> list[str]:
    """Makes these the LoRAs of a model or a diffusers pipeline. Returns the names of the parameters that they change.

    The weights that run have the bytes that `apply_lora_` would give, but the base is kept on the host. Each call
    starts from it, `[]` restores it, and a state dict holds it. LoRAs that were set on a part stay until `[]`.
    The arguments are those of `apply_lora_`, and a fault leaves the earlier LoRAs in place.
    """
    pairs = lora_pairs(loras)
    plans = plan_merges(model_or_pipeline, pairs, strict)
    with torch.inference_mode(False), torch.no_grad():
        switches = [list(_switches(plan, takes_all_off=not pairs)) for plan in plans]
        _refuse_written(plans, switches)
        for plan, own_switches in zip(plans, switches, strict=True):
            with plan.store:
                for switch in own_switches:
                    _apply(switch, plan.store, seed)
    return [name for plan in plans for name in plan.names]


def _switches(plan: Plan, takes_all_off: bool) -> Iterator[_Switch]:
    for module_name, module in plan.model.named_modules():
        if hidden := loras_of(module).keys() - own_parameters(module).keys():
            raise ValueError(
                f"{module_name}.{hidden.pop()} has LoRAs set, but is no longer a parameter, as after pruning or a "
                "parametrization. Remove that first"
            )
    for owners in owners_by_parameter(plan.model):
        owner, parameter = owners[0], owners[0].parameter
        name = f"{plan.component}.{plain_name(owner.name).removeprefix('base_model.model.')}".lstrip(".")
        target, record = plan.targets.get(id(parameter)), loras_of(owner.module).get(owner.attribute)
        if record is None:
            if target is None:
                continue
            if isinstance(parameter, Float8Tensor) and read_only_reason(parameter):
                raise ValueError(f"{name} is shared with another model, whose LoRAs it holds. Take those off first")
        elif name.endswith(f".{record.name}") and not takes_all_off:
            if target is None:
                continue
            part = name.removesuffix(f".{record.name}")
            raise ValueError(
                f"{part} has LoRAs from a call of its own, which this one would replace. "
                "Set these on that part too, or first take all off with []"
            )
        base = record.latest(plan.store.read(owner)) if isinstance(record, KeptBase) else None
        yield _Switch(owners, name, target, record, base)


def _refuse_written(plans: list[Plan], switches: list[list[_Switch]]) -> None:
    written = []
    for plan, own_switches in zip(plans, switches, strict=True):
        for switch in own_switches:
            if isinstance(switch.record, KeptBase) and switch.base is None:
                switch.record.merged_fingerprint = fingerprint(plan.store.read(switch.owners[0]))
                written.append(switch.name)
    if written:
        raise ValueError(
            f"{written_while_set(some(written))}. Nothing was changed. Load the values that you want with "
            "load_state_dict, or call set_loras again to go back to the kept base and drop that change"
        )


def _apply(switch: _Switch, store: WeightStore, seed: int) -> None:
    owners, target = switch.owners, switch.target
    if isinstance(switch.record, MergedOnLoad):
        switch.record.stop()
    record: KeptBase | MergedOnLoad | None = None
    values = switch.base
    if target is not None and any(update.strength for update in target.updates):
        device = store.execution_device(owners[0])
        merge = WeightMerge(target, seed, device)
        loaders = [loader for owner in owners if (loader := store.loader_of(owner)) is not None]
        # Only this kind has a kernel that is fast enough for every load.
        if merge.is_low_rank and isinstance(owners[0].parameter, Float8Tensor) and len(loaders) == len(owners):
            record = MergedOnLoad(switch.name, merge, owners, loaders)
        else:
            record, values = _merge_now(switch, merge, store, device)
            _record(owners, record)  # Before the write too, so that Ctrl-C cannot leave a merge without its base.
    if values is not None:
        protect(owners[0].parameter, False)
        store.write(owners, values, in_place=True)
        protect(owners[0].parameter, isinstance(record, KeptBase))
    _record(owners, record)


def _record(owners: list[Owner], record: KeptBase | MergedOnLoad | None) -> None:
    for owner in owners:
        record_loras(owner.module, owner.attribute, record)


def _merge_now(
    switch: _Switch, merge: WeightMerge, store: WeightStore, device: torch.device
) -> tuple[KeptBase, Tensor]:
    owner = switch.owners[0]
    base = store.read(owner) if switch.base is None else switch.base
    merged = merge(base.to(device))
    return KeptBase(switch.name, merge, base, merged, store.is_on_disk(owner)), merged
