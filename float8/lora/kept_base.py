"""The base of a weight whose LoRAs are merged into it, and the hooks that keep that base the latest one.

A state dict holds the base, and a load replaces it, just as for a weight that gets its LoRAs on each load.
"""

from typing import Any

import torch
from torch import Tensor, nn

from float8._compat import _accelerate, _torch
from float8._compat._torch import own_parameters
from float8.kernels.runtime.device import is_capturing
from float8.lora.weight_merge import WeightMerge
from float8.model.set_loras_state import SET_LORAS, loras_of
from float8.tensor import Float8Tensor
from float8.tensor.loading import as_loaded_into
from float8.tensor.requantizing import as_words
from float8.tensor.writes import set_read_only

_READ_ONLY = (
    "this weight has LoRAs merged into it, so a write would not reach its base. "
    "Take them off with set_loras(model, []) first, and set them again afterwards"
)


def fingerprint(values: Tensor) -> tuple:
    """Changes with any write. Summing the running sums makes it notice values that only change places."""
    if isinstance(values, Float8Tensor):
        return fingerprint(values._shown(values._qdata)), fingerprint(values.scale)
    return values.dtype, values.shape, as_words(values).cumsum(0).sum().item()


def protect(parameter: Tensor, is_merged: bool) -> None:
    """Makes an fp8 weight refuse writes until it moves. `KeptBase.latest` notices all other writes."""
    if isinstance(parameter, Float8Tensor) and not parameter.is_meta:
        set_read_only(parameter, _READ_ONLY if is_merged else None)


class KeptBase:
    """Keeps the base and the LoRAs of one weight on the host. Tied parameters share it."""

    def __init__(self, name: str, merge: WeightMerge, base: Tensor, merged: Tensor, is_on_disk: bool = False) -> None:
        self.name = name  # as the call that set the LoRAs knew the weight
        self.merge = merge
        self.is_on_disk = is_on_disk  # so the parameter holds no values
        self.hold(base, merged)

    def hold(self, base: Tensor, merged: Tensor) -> None:
        with torch.inference_mode(False):  # or it would count no writes
            self.values = base.detach().to("cpu", copy=base.is_inference())
        self.merged_fingerprint, self.version = fingerprint(merged), _torch.version(self.values)
        self.merge.rest_on_host()

    def merged(self, device: torch.device) -> Tensor:
        try:
            return self.merge(self.values.to(device))
        finally:
            self.merge.rest_on_host()

    def is_base(self, found: tuple, current: Tensor) -> bool:
        """Tells whether `current`, with the fingerprint `found`, is the base. accelerate's files hold it densely."""
        base = self.values.to(current.dtype)
        is_widened = isinstance(base, Float8Tensor) and not isinstance(current, Float8Tensor)
        return found == fingerprint(base.dequantize() if is_widened else base)

    def latest(self, current: Tensor) -> Tensor | None:
        """Returns the base, given what the parameter holds now, or None after a change that still has the LoRAs."""
        base = self.values
        if current.shape != base.shape:
            return current
        found = fingerprint(current)
        if found == self.merged_fingerprint or self.is_base(found, current):
            if isinstance(base, Float8Tensor) and base.dtype != current.dtype:
                return base._with(base.stride(), dtype=current.dtype)
            return base.to(current.dtype)
        merged = self.merged(current.device)
        if not isinstance(base, Float8Tensor):
            for narrowest in (base.dtype, torch.bfloat16, torch.float16):  # the model may have been cast, and cast back
                if found == fingerprint(merged.to(narrowest).to(current.dtype)):
                    return base.to(narrowest).to(current.dtype)
        return current if _are_unrelated(current, merged) else None


def _are_unrelated(current: Tensor, merged: Tensor) -> bool:
    """Tells whether the weight was replaced, and not just changed or replaced in part."""
    new, old = (torch.zeros(each.shape, device=each.device).copy_(each).flatten() for each in (current, merged))
    has_old_values = ((new == old) & (old != 0)).sum() > len(old) / 32
    return not has_old_values and not (new @ old).abs() > new.norm() * old.norm() / 2


def kept_bases(module: nn.Module) -> dict[str, KeptBase]:
    return {attribute: record for attribute, record in loras_of(module).items() if isinstance(record, KeptBase)}


def written_while_set(names: str) -> str:
    return f"{names} changed while LoRAs were set, so the base and the LoRAs can no longer be told apart there"


def _put_base_in_state_dict(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict) -> None:
    for attribute, kept in kept_bases(module).items():
        current = state_dict.get(prefix + attribute)
        # With keep_vars, torch's tracers ask for the very parameters that run.
        if current is None or current is own_parameters(module)[attribute] or current.is_meta:
            continue
        base = kept.values if kept.is_on_disk else kept.latest(current)
        if base is None:
            advice = "Load the values that you want with load_state_dict, or see what set_loras(model, []) says"
            raise ValueError(f"{written_while_set(prefix + attribute)}. {advice}")
        state_dict[prefix + attribute] = base.detach()
        if not _torch.has_hook(module, _check_after_state_dict):
            module.register_forward_pre_hook(_check_after_state_dict)


def _check_after_state_dict(module: nn.Module, inputs: Any) -> None:
    """Guards the next forward, since accelerate offloads by way of a state dict and would run the base alone."""
    if not torch.compiler.is_compiling():
        _check_once(module)
    elif hasattr(module, _accelerate.HOOK):
        torch.compiler.disable(_check_once)(module)


def _check_once(module: nn.Module) -> None:
    offload_hook = _accelerate.offload_hook(module)
    for attribute, kept in kept_bases(module).items():
        parameter: Any = own_parameters(module)[attribute]
        if is_capturing(parameter.device):
            return
        is_offloaded = offload_hook is not None and parameter.is_meta
        current = _accelerate.read_offloaded(offload_hook, attribute) if is_offloaded else parameter
        if kept.is_on_disk or current.is_meta:
            continue
        found = fingerprint(current)
        runs_base = found != kept.merged_fingerprint and kept.is_base(found, current)
        if runs_base and is_offloaded:
            merged = kept.merged(_accelerate.execution_device(module) or current.device)
            _accelerate.write_offloaded(offload_hook, attribute, merged.to("cpu", current.dtype))
        elif runs_base or _torch.version(kept.values) != kept.version:
            raise RuntimeError(f"the base of {kept.name} was offloaded or written to since: call set_loras again")
    _torch.remove_hook(module, _check_after_state_dict)


def _merge_into_loaded(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict, *_: Any) -> None:
    """Makes the loaded values the base, and gives torch their merge. The dict is torch's own copy."""
    assigns = metadata.get("assign_to_params_buffers", False)
    for attribute, kept in kept_bases(module).items():
        parameter: Any = own_parameters(module)[attribute]
        value = state_dict.get(prefix + attribute)
        if not isinstance(value, Tensor) or value.shape != parameter.shape or value is parameter:
            continue
        if value.is_meta or (parameter.is_meta and not assigns):
            continue
        if parameter.is_meta and fingerprint(value) == kept.merged_fingerprint:
            continue  # this is how diffusers fills a fused projection
        if kept.is_on_disk:
            raise ValueError(f"{prefix}{attribute} is offloaded to disk, where a load would not reach it")
        with torch.no_grad():
            base = value.detach() if assigns else as_loaded_into(parameter, value)
            state_dict[prefix + attribute] = merged = kept.merge(base)
        kept.hold(base, merged)
        protect(parameter, False)


def _protect_loaded(module: nn.Module, incompatible_keys: Any) -> None:
    for attribute in kept_bases(module):
        protect(own_parameters(module)[attribute], True)  # type: ignore[arg-type]


def record_loras(module: nn.Module, attribute: str, record: Any) -> None:
    """Notes how a parameter has its LoRAs, or with None that it has none. The module's hooks follow suit."""
    records = {name: each for name, each in (loras_of(module) | {attribute: record}).items() if each is not None}
    vars(module)[SET_LORAS] = records
    if not records:
        del vars(module)[SET_LORAS]
    for hook in (_put_base_in_state_dict, _merge_into_loaded, _protect_loaded):
        _torch.remove_hook(module, hook)
    if kept_bases(module):
        module.register_state_dict_post_hook(_put_base_in_state_dict)
        module.register_load_state_dict_pre_hook(_merge_into_loaded)
        module.register_load_state_dict_post_hook(_protect_loaded)
    else:
        _torch.remove_hook(module, _check_after_state_dict)
