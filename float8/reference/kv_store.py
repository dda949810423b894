"""One layer's cached keys and values: how they are stored, written and read.

Tokens lie in blocks of 32. In a rounded store, a block is rounded to fp8 once it is full: its keys lose their mean,
which takes a large bias out, and then each token's key and value get a scale. The first block and the last two are read
unrounded, since they draw most of the attention. A token's slot is its position modulo the capacity, so a layer with a
sliding window needs room for little more than that window.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from float8.reference.casts import decode, round_nearest, scale_for

BLOCK = 32
FP8 = torch.float8_e4m3fn
# The latest blocks take turns in these. One more is kept than is read, so that the last 32 tokens can be taken back.
RECENT_BLOCKS = 3


class Codes(NamedTuple):
    qdata: Tensor  # fp8 [batch, heads, capacity, size]
    scale: Tensor  # bfloat16 [batch, heads, capacity]


class Rounded(NamedTuple):
    keys: Codes
    values: Codes
    means: Tensor  # [batch, heads, capacity / BLOCK, size]: what each block's keys have lost


class KVStore(NamedTuple):
    """Without `rounded`, the dense tensors hold every token. With it, they hold the first block and the recent ones."""

    keys: Tensor  # [batch, heads, slots, size]
    values: Tensor
    rounded: Rounded | None = None

    @property
    def capacity(self) -> int:
        return (self.rounded.keys.qdata if self.rounded else self.keys).shape[2]


def empty_store(keys: Tensor, values: Tensor, capacity: int, is_rounded: bool) -> KVStore:
    """Makes a store for tokens like these. The capacity is a multiple of BLOCK."""

    def zeros(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return like.new_zeros(*like.shape[:2], *shape, dtype=dtype)

    def codes(like: Tensor) -> Codes:
        qdata = zeros(like, capacity, like.shape[3], dtype=torch.uint8).view(FP8)
        return Codes(qdata, zeros(like, capacity, dtype=torch.bfloat16))

    slots = (1 + RECENT_BLOCKS) * BLOCK if is_rounded else capacity
    rounded = Rounded(codes(keys), codes(values), zeros(keys, capacity // BLOCK, keys.shape[3])) if is_rounded else None
    return KVStore(zeros(keys, slots, keys.shape[3]), zeros(values, slots, values.shape[3]), rounded)


def dense_slots(store: KVStore, positions: Tensor) -> Tensor:
    if store.rounded is None:
        return positions % store.capacity
    return torch.where(positions < BLOCK, positions, BLOCK + positions % (RECENT_BLOCKS * BLOCK))


def read(store: KVStore, positions: Tensor, newest: Tensor | int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the keys and values at these positions, as the token at position `newest` sees them."""
    slots = dense_slots(store, positions)
    keys, values = (each.index_select(2, slots).to(dtype) for each in (store.keys, store.values))
    if store.rounded is None:
        return keys, values
    is_dense = ((positions < BLOCK) | (positions // BLOCK >= newest // BLOCK - 1))[:, None]
    rounded_keys, rounded_values = read_rounded(store.rounded, positions % store.capacity, dtype)
    return keys.where(is_dense, rounded_keys), values.where(is_dense, rounded_values)


def read_rounded(rounded: Rounded, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    def widened(codes: Codes) -> Tensor:
        qdata = codes.qdata.view(torch.uint8).index_select(2, slots).view(FP8)
        return decode(qdata).mul_(codes.scale.index_select(2, slots)[..., None])

    keys = widened(rounded.keys).add_(rounded.means.index_select(2, slots // BLOCK)).to(dtype)
    return keys, widened(rounded.values).to(dtype)


def write(store: KVStore, keys: Tensor, values: Tensor, start: int) -> None:
    """Stores tokens [batch, heads, count, size] from the position `start` on, as appending them one by one would."""
    end = start + keys.shape[2]

    def positions(first: int, last: int) -> Tensor:
        return torch.arange(first, last, device=keys.device)

    def write_dense(first: int, last: int) -> None:
        if (first := max(first, start)) < (last := min(last, end)):
            slots = dense_slots(store, positions(first, last))
            store.keys.index_copy_(2, slots, keys[:, :, first - start : last - start])
            store.values.index_copy_(2, slots, values[:, :, first - start : last - start])

    if store.rounded is None:
        write_dense(end - store.capacity, end)
        return
    last = end // BLOCK * BLOCK
    if (first := max(start // BLOCK * BLOCK, last - store.capacity)) < last:
        earlier = dense_slots(store, positions(min(first, start), start))
        full_blocks = (
            torch.cat([stored.index_select(2, earlier), new[:, :, max(first - start, 0) : last - start]], dim=2)
            for stored, new in ((store.keys, keys), (store.values, values))
        )
        _write_rounded(store.rounded, _round_blocks(*full_blocks), positions(first, last) % store.capacity)
    write_dense(0, BLOCK)
    write_dense(max(BLOCK, end - RECENT_BLOCKS * BLOCK), end)


def append(key: Tensor, value: Tensor, store: KVStore, position: Tensor) -> None:
    """Stores one token [batch, heads, size]. It never waits for the device, and so can be a part of a CUDA graph."""
    slot = dense_slots(store, position[None])
    store.keys.index_copy_(2, slot, key[:, :, None])
    store.values.index_copy_(2, slot, value[:, :, None])
    if store.rounded is not None:
        block = position // BLOCK * BLOCK + torch.arange(BLOCK, device=key.device)
        dense = (each.index_select(2, dense_slots(store, block)) for each in (store.keys, store.values))
        _write_rounded(store.rounded, _round_blocks(*dense), block % store.capacity, position == block[-1])


def _round_blocks(keys: Tensor, values: Tensor) -> Rounded:
    def codes(tokens: Tensor) -> Codes:
        scale = scale_for(tokens.abs().amax(-1), FP8).bfloat16()
        return Codes(round_nearest(tokens / scale[..., None], FP8), scale)

    blocks = sums = keys.float().unflatten(2, (-1, BLOCK))
    while sums.shape[3] > 1:  # Adding halves gives the same bits on every device.
        sums = torch.add(*sums.chunk(2, dim=3))
    means = (sums / BLOCK).nan_to_num_(0, 0, 0).to(keys.dtype)  # One bad token must not spoil its neighbours.
    return Rounded(codes((blocks - means).flatten(2, 3)), codes(values.float()), means.squeeze(3))


def _write_rounded(target: Rounded, source: Rounded, slots: Tensor, condition: Tensor | None = None) -> None:
    def put(stored: Tensor, index: Tensor, new: Tensor) -> None:
        stored.index_copy_(2, index, new if condition is None else new.where(condition, stored.index_select(2, index)))

    for stored, new in ((target.keys, source.keys), (target.values, source.values)):
        put(stored.qdata.view(torch.uint8), slots, new.qdata.view(torch.uint8))
        put(stored.scale, slots, new.scale)
    put(target.means, slots[::BLOCK] // BLOCK, source.means)
