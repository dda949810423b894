"""The calls of a decoding step's attention. Their tensors are contiguous, and start on 16-byte boundaries."""

from typing import Any, NamedTuple

from float8.kernels.specs import TensorOrSpec
from float8.reference.kv_store import BLOCK, Codes, KVStore, Rounded

SAMPLE_CAPACITY = 8 * BLOCK
_SAMPLE_BATCH = 2


class Append(NamedTuple):
    key: TensorOrSpec  # [batch, heads, size]
    value: TensorOrSpec
    store: KVStore
    position: TensorOrSpec  # int64 []

    def sample(self) -> "Append":
        return Append(_small(self.key), _small(self.value), _small_store(self.store), self.position)


class DecodeAttention(NamedTuple):
    """`reference.attention.decode_attention` describes these fields."""

    query: TensorOrSpec
    store: KVStore
    position: TensorOrSpec
    mask: TensorOrSpec
    sinks: TensorOrSpec = None
    scale: float = 1.0
    softcap: float | None = None
    window: int | None = None

    def sample(self) -> "DecodeAttention":
        mask = self.mask.new(_SAMPLE_BATCH, SAMPLE_CAPACITY)
        return self._replace(query=_small(self.query), store=_small_store(self.store), mask=mask)


def _small(spec: Any, length: int | None = None) -> Any:
    _, heads, own_length, *rest = spec.shape
    return spec.new(_SAMPLE_BATCH, heads, length or own_length, *rest)


def _small_store(store: KVStore) -> KVStore:
    if store.rounded is None:
        return KVStore(_small(store.keys, SAMPLE_CAPACITY), _small(store.values, SAMPLE_CAPACITY))
    keys, values = (Codes(*(_small(part, SAMPLE_CAPACITY) for part in codes)) for codes in store.rounded[:2])
    rounded = Rounded(keys, values, _small(store.rounded.means, SAMPLE_CAPACITY // BLOCK))
    return KVStore(_small(store.keys), _small(store.values), rounded)
