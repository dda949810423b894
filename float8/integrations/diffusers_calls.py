"""Places where diffusers takes a weight for a plain tensor, and has no hook. None of its functions is replaced.

Each makes a call that reaches the fp8 weight, whose handler sees who is calling.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from float8.model import _diffusers
from float8.model.offload import is_offloaded_to_disk
from float8.model.set_loras_state import merges_on_load
from float8.tensor import Float8Tensor
from float8.tensor.assignment import set_data
from float8.tensor.callers import caller, module_of
from float8.tensor.packing import pack, packed_size, unpack
from float8.tensor.wrapper import FUNCTIONS, handles


def _may_be_diffusers() -> bool:
    return not torch.compiler.is_compiling() and "diffusers" in sys.modules


def _is_in(frame: Any, function: tuple[str, str]) -> bool:
    if frame and frame.f_code.co_name == "<dictcomp>":  # before Python 3.12
        frame = frame.f_back
    return module_of(frame).startswith(function[0]) and frame.f_code.co_name == function[1]


@handles(FUNCTIONS, Tensor.data.__get__)  # type: ignore[attr-defined]
def _get_data(w: Float8Tensor) -> Any:
    frame: Any = caller() if _may_be_diffusers() else None
    if _is_in(frame, _diffusers.OFFLOAD_TO_DISK):
        return _pack_for_disk(w, frame.f_locals["self"])
    if _is_in(frame, _diffusers.FUSE_PROJECTIONS):
        while frame and not _is_in(frame, _diffusers.FUSE_ALL_PROJECTIONS):
            frame = frame.f_back
        if frame:
            _require_values(frame.f_locals["self"], "fuse_qkv_projections")
    return NotImplemented


def _require_values(model: nn.Module, action: str) -> None:
    """For what reads the parameters between two forward passes."""
    if is_offloaded_to_disk(model):
        raise ValueError(f"the model is offloaded to disk, so its parameters hold no values. Call {action} before that")
    if merges_on_load(model):
        raise ValueError(
            f"offloaded weights get their LoRAs as they are loaded, so {action} would lose them. "
            "Take them off with set_loras(model, []) first, and use apply_lora_ to merge them for good"
        )


def _pack_for_disk(w: Float8Tensor, group: Any) -> Tensor:
    """Group offloading saves each parameter's `.data` with safetensors, and then keeps an `empty_like` of it."""
    if _diffusers.is_on_disk(group):  # only the size is wanted
        return torch.empty((), dtype=torch.uint8, device=w.device).expand(packed_size(w))
    return pack(w)


@handles(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def _unpack_from_disk(w: Float8Tensor, value: Tensor) -> None:
    if type(value) is Tensor and _may_be_diffusers():
        frame = caller()
        if _is_in(frame, _diffusers.ONLOAD_FROM_DISK) or _is_in(frame, _diffusers.OFFLOAD_TO_DISK):
            value = unpack(value, w)
    set_data(w, value)


@handles(FUNCTIONS, Tensor.detach)
def _stop_unprepared_save(w: Float8Tensor) -> Any:
    """`save_pretrained` deletes the folder's old shards before it finds that it cannot write a weight."""
    frame: Any = caller() if _may_be_diffusers() else None
    while module_of(frame) == "torch.nn.modules.module":  # state_dict
        frame = frame.f_back
    if not _is_in(frame, _diffusers.SAVE_PRETRAINED):
        return NotImplemented
    model = frame.f_locals["self"]
    if w is next((each for each in model.parameters() if isinstance(each, Float8Tensor)), None):  # once is enough
        _require_values(model, "save_pretrained")
    if frame.f_locals.get("safe_serialization") and getattr(model, "hf_quantizer", None) is None:
        raise RuntimeError(
            "save_pretrained can write fp8 weights only if float8 loaded or quantized the whole model. "
            "No weights were written or deleted. Use float8.save"
        )
    return NotImplemented


@handles(FUNCTIONS, Tensor.copy_)
def _fuse_in_fp8(target: Tensor, source: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`fuse_qkv_projections` joins the weights, which keeps them fp8, but then copies them into a new dense layer."""
    is_to_dense = type(target) is nn.Parameter and isinstance(source, Float8Tensor)
    if is_to_dense and _may_be_diffusers() and _is_in(frame := caller(), _diffusers.FUSE_PROJECTIONS):
        for layer in frame.f_locals["self"].children():
            if getattr(layer, "weight", None) is target:
                layer.weight = nn.Parameter(source, requires_grad=False)
                return layer.weight
    return NotImplemented
