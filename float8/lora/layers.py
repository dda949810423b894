"""From the tensors that a file has for one layer to the updates of its weight and its bias."""

import torch
from torch import Tensor

from float8.lora.options import Options
from float8.lora.updates import Change, Difference, Hadamard, Kronecker, LowRank, Update
from float8.recipe import DENSE_DTYPES

Parts = dict[str, Tensor]


def updates_of(layer: str, parts: Parts, options: Options) -> dict[str, Update]:
    """Returns a layer's updates under "weight" and "bias". An error's text goes between two names."""
    parts = _checked(parts)
    alpha, up_bias, bias = (parts.pop(name, None) for name in ("alpha", "up_bias", "diff_b"))
    magnitude = _magnitude(parts)
    updates = {} if bias is None else {"bias": Update(Difference(_matrix(bias)), 1.0)}
    if not parts and bias is not None and magnitude is None and up_bias is None:
        return updates

    change, rank = _change(parts)
    if parts:
        raise ValueError(f"has a stray {' and '.join(parts)}")
    if isinstance(change, Difference):
        scale = 1.0
    elif alpha is None:
        scale = options.scale_of(layer, rank)
    else:  # LyCORIS stores an alpha with two whole Kronecker factors too, and ignores it
        scale = alpha.item() / rank if rank else 1.0
    if magnitude is None and options.is_dora:
        raise ValueError("was trained with use_dora, but has no magnitude")
    if up_bias is not None:
        if bias is not None or magnitude is not None:
            raise ValueError("has a bias in lora_B as well as a diff_b or a magnitude")
        updates["bias"] = Update(Difference(_matrix(up_bias)), scale)
    return updates | {"weight": Update(change, scale, magnitude)}


def _checked(parts: Parts) -> Parts:
    for name, tensor in parts.items():
        if name == "alpha" and tensor.numel() != 1:
            raise ValueError("has an alpha that is not one number")
        if name != "alpha" and tensor.dtype not in DENSE_DTYPES:
            raise ValueError(f"has {tensor.dtype} values")
        # ai-toolkit's alpha for whole Kronecker factors overflows float16. One that is used is checked with the rest.
        if name != "alpha" and tensor.numel() and not all(each.isfinite() for each in torch.aminmax(tensor)):
            raise ValueError("holds NaN or inf")
    return dict(parts)


def _change(parts: Parts) -> tuple[Change, int | None]:
    """Takes its tensors out of `parts`. Also gives the rank that divides alpha."""
    if "diff" in parts:
        return Difference(_matrix(parts.pop("diff"))), None
    if any(name.startswith("hada_") for name in parts):
        first, second = (_low_rank(parts, f"hada_w{i}_a", f"hada_w{i}_b", f"hada_t{i}") for i in (1, 2))
        if first.shape != second.shape:
            raise ValueError(f"multiplies {list(first.shape)} by {list(second.shape)} element by element")
        return Hadamard(first, second), len(first.down)
    if any(name.startswith("lokr_") for name in parts):
        factors, rank = [], None
        for name, core in (("lokr_w1", "lokr_t1"), ("lokr_w2", "lokr_t2")):
            if name in parts:
                factors.append(_matrix(parts.pop(name)))
            else:
                factor = _low_rank(parts, f"{name}_a", f"{name}_b", core)
                factors.append(factor.dense())
                rank = len(factor.down)
        left, right = factors
        return Kronecker(left, right, torch.arange(len(left) * len(right))), rank
    change = _low_rank(parts, "up", "down", "mid")
    return change, len(change.down)


def _low_rank(parts: Parts, up_name: str, down_name: str, core_name: str) -> LowRank:
    if missing := [name for name in (up_name, down_name) if name not in parts or parts[name].ndim < 2]:
        raise ValueError(f"has no {' or '.join(missing)} matrix")
    up, down = parts.pop(up_name).flatten(1), parts.pop(down_name).flatten(1)
    if (core := parts.pop(core_name, None)) is not None:  # a Tucker decomposition keeps a convolution's kernel in it
        if core.ndim < 3 or core.shape[1] != len(down):
            raise ValueError(f"has a {core_name} {list(core.shape)} that does not fit its {down_name}")
        up = up if core_name == "mid" else up.T
        down = torch.einsum("ijk,jc->ick", core.flatten(2).cpu().double(), down.cpu().double()).float().flatten(1)
    if up.shape[1] != len(down):
        raise ValueError(f"has {up_name} {list(up.shape)} and {down_name} {list(down.shape)}, of different ranks")
    return LowRank(up, down)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)


def _magnitude(parts: Parts) -> Tensor | None:
    """Takes out DoRA's magnitudes. PEFT's are for the outputs, and the shape of LyCORIS's says what they are for."""
    if "magnitude" in parts:
        return parts.pop("magnitude").reshape(-1, 1)
    return _matrix(parts.pop("dora_scale")) if "dora_scale" in parts else None
