"""The steps around the two products of a mixture of experts, defined in plain torch. Kernels only make them faster."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class Activation(NamedTuple):
    function: str = "identity"
    gated: bool = False  # a row holds its gates, and then as many values for them to multiply


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns each id's position in a stable sort, and where each expert's ids end.

    Ids that no expert has come last.
    """
    sorted_ids, order = ids.flatten().where(ids.flatten() >= 0, experts).clamp(max=experts).sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(experts, device=ids.device), right=True)
    return order.argsort().int().view(ids.shape), offsets.int()


def scatter_rows(x: Tensor, scale: Tensor | None, positions: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns each row of x [tokens, k], and of its scales, at each of its positions [tokens, top_k]."""
    tokens = positions.flatten().argsort() // max(positions.shape[1], 1)
    return x.view(torch.uint8)[tokens].view(x.dtype), None if scale is None else scale[tokens]


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Applies the activation in float32, unless x is wider, and rounds once."""
    wide, function = x.to(torch.promote_types(x.dtype, torch.float32)), FUNCTIONS[activation.function]
    if not activation.gated:
        return function(wide).to(x.dtype)
    gates, values = wide.chunk(2, -1)
    return (function(gates) * values).to(x.dtype)


def weighted_sum(x: Tensor, weights: Tensor, positions: Tensor | None) -> Tensor:
    """Sums each token's rows by weights [tokens, top_k], in that order. Without positions, x lies in that order too."""
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = x.view(*weights.shape, x.shape[1]) if positions is None else x[positions]
    total = x.new_zeros(len(weights), x.shape[1], dtype=wide)
    for choice, weight in zip(rows.unbind(1), weights.to(wide).unbind(1), strict=True):
        total += choice * weight[:, None]
    return total.to(x.dtype)
