"""Merges adapters into one weight."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from float8 import ops
from float8.recipe import DENSE_DTYPES
from float8.reference import Adapter
from float8.tensor.base import Float8Tensor


def merge_lora(w: Float8Tensor, adapters: Iterable[Adapter], *, seed: int | None = None) -> Float8Tensor:
    """Returns a new weight of `w + sum(strength * up @ down)`, summed in float32 and rounded once, stochastically.

    `w` is not changed. Scales grow where they have to, so nothing is clipped.

    Args:
        adapters: (up [N, rank], down [rank, K], strength) for each. For stacked experts, a factor may be stacked too.
        seed: the same seed gives the same bytes on every device. None follows `torch.manual_seed`.
    """
    if not isinstance(w, Float8Tensor):
        raise TypeError(f"merge_lora takes a Float8Tensor, not a {type(w).__name__}")
    ups, downs, strengths = [], [], []
    for position, adapter in enumerate(adapters):
        check_adapter(w.shape, adapter, f"adapter {position}")
        up, down, strength = adapter
        if strength != 0:
            ups.append(up.detach().to(w.device).expand(*w.shape[:-2], -1, -1))
            downs.append(down.detach().to(w.device).expand(*w.shape[:-2], -1, -1))
            strengths.append(float(strength))
    if not strengths:
        return w.detach().clone()  # type: ignore[return-value]
    if w._layout.transposed:
        ups, downs = [down.mT for down in downs], [up.mT for up in ups]

    block = w._block
    key = ops.seed_tensor(seed, w.device)
    qdata, scale = ops.merge_lora(w._shown(w._qdata), w._regridded(block), *block, ups, downs, strengths, key)
    merged = Float8Tensor(qdata, scale, w.recipe, w.dtype, w._input_scale)
    return merged._with(transposed=True) if w._layout.transposed else merged


def check_adapter(shape: Sequence[int], adapter: Adapter, name: str) -> None:
    is_triple = isinstance(adapter, tuple | list) and len(adapter) == 3
    if not is_triple or not all(isinstance(factor, Tensor) and factor.dtype in DENSE_DTYPES for factor in adapter[:2]):
        raise TypeError(f"{name} must be (up, down, strength), with floating-point tensors as up and down")
    up, down, strength = adapter
    stacks_fit = all(factor.ndim >= 2 and factor.shape[:-2] in ((), shape[:-2]) for factor in (up, down))
    if not stacks_fit or (up.shape[-2], down.shape[-1]) != shape[-2:] or up.shape[-1] != down.shape[-2]:
        raise ValueError(
            f"{name} has up {list(up.shape)} and down {list(down.shape)}, but a weight {list(shape)} needs "
            f"up [{shape[-2]}, rank] and down [rank, {shape[-1]}]"
        )
    if not abs(strength) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} has strength {strength}, which is not finite")
