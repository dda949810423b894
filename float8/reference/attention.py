"""Attention of one new token for each sequence, over a store of keys and values."""

import math

import torch
from torch import Tensor

from float8.reference import kv_store
from float8.reference.kv_store import KVStore


def decode_attention(
    query: Tensor,
    store: KVStore,
    position: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
    window: int | None,
) -> Tensor:
    """Attends in float32, and rounds once. It never waits for the device. A row that sees no token gives zeros.

    Args:
        query: [batch, query heads, size]. Neighbouring query heads share a head of the store.
        position: that of the newest token, which the store already holds.
        mask: [batch, more than `position`], true where a token may be seen.
        sinks: a score for each query head, which takes a part in the softmax and has no value.
        softcap: scores become `softcap * tanh(score / softcap)`.
        window: only so many of the latest tokens are seen.
    """
    wide, (batch, query_heads, _), heads = (
        torch.promote_types(query.dtype, torch.float32),
        query.shape,
        store.keys.shape[1],
    )
    positions = position - torch.arange(min(store.capacity, window or store.capacity), device=query.device)
    is_seen = (positions >= 0) & mask.index_select(1, positions.clamp(min=0))
    keys, values = kv_store.read(store, positions.clamp(min=0), position, wide)
    scores = query.to(wide).unflatten(1, (heads, -1)) @ keys.mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~is_seen[:, None, None], -math.inf)
    # Without sinks, the lowest finite score takes all of a row that sees nothing.
    sinks = query.new_full((query_heads,), torch.finfo(wide).min, dtype=wide) if sinks is None else sinks.to(wide)
    probabilities = torch.cat([scores, sinks.view(heads, -1, 1).expand(batch, -1, -1, -1)], dim=-1).softmax(-1)
    out = probabilities[..., :-1] @ values.masked_fill(~is_seen[:, None, :, None], 0)
    return out.flatten(1, 2).to(query.dtype)
