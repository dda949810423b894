"""`KVCache`: a cache for transformers that stores keys and values in fp8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from float8._compat._torch import tree_leaves, tree_map_only
from float8.recipe import count_blocks
from float8.reference import kv_store
from float8.reference.kv_store import BLOCK, RECENT_BLOCKS

PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_SPARE_TOKENS = 2 * BLOCK


class KVCache(cache_utils.Cache):
    """Stores a language model's keys and values in fp8, in little over half the memory. It grows as it is filled.

    Pass it as `past_key_values` to `float8.generate`, to `model.generate` or to the model itself. The first 32 tokens
    and at least the last 32 stay unrounded.
    """

    def __init__(self, config: Any) -> None:
        if config.is_encoder_decoder:
            raise ValueError("KVCache is for decoder-only models, and this config is an encoder-decoder's")
        layers = cache_utils.DynamicCache(config=config).layers
        if not any(type(layer) in PLAIN_LAYERS for layer in layers):
            raise ValueError(f"a {config.model_type} model has no plain attention for a KVCache to serve")
        # The states of other layers, such as linear attention, stay as transformers keeps them.
        super().__init__([StoredLayer(window_of(each)) if type(each) in PLAIN_LAYERS else each for each in layers])

    @property
    def nbytes(self) -> int:
        """The memory that the keys and values take, with their scales and the room for later tokens."""
        stores = [layer.store for layer in self.layers if isinstance(layer, StoredLayer)]
        return sum(tensor.nbytes for tensor in tree_leaves(stores) if tensor is not None)


def window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


class StoredLayer(cache_utils.CacheLayerMixin):
    """One layer of a cache, whose tokens lie in a KVStore. `keys` and `values` are dense copies."""

    is_croppable = True
    supports_early_init = False
    store: Any  # a KVStore, once the first tokens have shown their shape

    def __init__(self, sliding_window: int | None, is_rounded: bool = True) -> None:
        self.sliding_window, self.is_sliding, self._is_rounded = sliding_window, sliding_window is not None, is_rounded
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """Gives the codes as bytes, since torch cannot unpickle an fp8 tensor."""
        return vars(self) | {"store": tree_map_only(Tensor, _as_bytes, self.store)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, store=tree_map_only(Tensor, _as_fp8, state["store"]))

    def reset(self) -> None:
        self.store, self.is_initialized, self._has_dropped_gradients = None, False, False
        self.restart_at(0)

    def restart_at(self, position: int) -> None:
        """Forgets the tokens but keeps their memory. The next one that is written has this position."""
        self.length = self._furthest = position

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        with torch.inference_mode(False):  # The cache may be filled further outside that mode.
            self.store = kv_store.empty_store(key_states, value_states, 0, self._is_rounded)
        self.is_initialized = True

    def reserve(self, length: int) -> None:
        """Makes room for the positions before `length`."""
        if self.sliding_window is not None:
            length = min(length, self.sliding_window + _SPARE_TOKENS)
        if length > self.store.capacity:
            old, capacity = self.store, count_blocks(length, BLOCK) * BLOCK
            with torch.inference_mode(False):
                store = kv_store.empty_store(old.keys, old.values, capacity, self._is_rounded)
            for larger, smaller in zip(tree_leaves(store), tree_leaves(old), strict=True):
                if smaller is not None:  # A store wraps around only once it has its full size.
                    _as_bytes(larger)[:, :, : smaller.shape[2]] = _as_bytes(smaller)
            self.store = store

    def write(self, keys: Tensor, values: Tensor) -> None:
        if self.store is None:
            self.lazy_initialization(keys, values)
        if len(keys) != len(self.store.keys) or keys.shape[1::2] != self.store.keys.shape[1::2]:
            raise ValueError(
                f"this cache holds a batch of {len(self.store.keys)} with heads {list(self.store.keys.shape[1::2])}, "
                f"but got {len(keys)} with {list(keys.shape[1::2])}. Use a new cache, or call reset()"
            )
        if (end := self.length + keys.shape[2]) > self.store.capacity:
            self.reserve(end + max(_SPARE_TOKENS, self.length // 16))  # Growing by a share keeps the copying linear.
        dtype = self.store.keys.dtype
        kv_store.write(self.store, keys.detach().to(dtype), values.detach().to(dtype), self.length)
        self.advance(keys.shape[2])

    def advance(self, count: int) -> None:
        """Counts tokens that have been written to the store."""
        self.length += count
        self._furthest = max(self._furthest, self.length)

    def read(self, first: int) -> tuple[Tensor, Tensor]:
        """Returns the tokens from the position `first` on, as the next token sees them."""
        positions = torch.arange(first, self.length, device=self.store.keys.device)
        return kv_store.read(self.store, positions, self.length, self.store.keys.dtype)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        past = self.read(self.first_visible) if self.length else None
        self.write(key_states, value_states)
        keys, values = key_states, value_states
        if past is not None:
            keys, values = torch.cat([past[0].to(keys), keys], dim=2), torch.cat([past[1].to(values), values], dim=2)
            if self._has_dropped_gradients and keys.requires_grad:
                keys.register_hook(_refuse_gradient)
        self._has_dropped_gradients |= key_states.requires_grad or value_states.requires_grad
        return keys, values

    @property
    def first_visible(self) -> int:
        """The position of the oldest token that the next one can see."""
        return 0 if self.sliding_window is None else max(0, self.length - self.sliding_window + 1)

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return None if self.store is None else self.read(self.first_visible)[0]

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return None if self.store is None else self.read(self.first_visible)[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length - self.first_visible + query_length, self.first_visible

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        if self.store is None:
            return
        length = max(0, self.length + tokens_to_remove)
        if self.sliding_window and max(0, length - self.sliding_window + 1) < self._furthest - self.store.capacity:
            raise ValueError(f"{-tokens_to_remove} tokens cannot be removed: a sliding window has dropped earlier ones")
        self.length = length
        first, end = max(BLOCK, (length // BLOCK - 1) * BLOCK), min(length, self._furthest - RECENT_BLOCKS * BLOCK)
        if self.store.rounded and first < end:  # These are recent again, but later tokens have taken their slots.
            positions = torch.arange(first, end, device=self.store.keys.device)
            tokens = kv_store.read_rounded(self.store.rounded, positions % self.store.capacity, self.store.keys.dtype)
            for dense, restored in zip(self.store, tokens, strict=False):
                dense.index_copy_(2, kv_store.dense_slots(self.store, positions), restored)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_batch(lambda tensor: tensor[torch.as_tensor(indices, device=tensor.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        def changed(tensor: Tensor) -> Tensor:
            return change(_as_bytes(tensor)).view(tensor.dtype)

        with torch.inference_mode(False):
            self.store = tree_map_only(Tensor, changed, self.store)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Some devices can do nothing with fp8 but view it."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _as_fp8(tensor: Tensor) -> Tensor:
    return tensor.view(kv_store.FP8) if tensor.itemsize == 1 else tensor


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError("no gradient flows through a KVCache to earlier tokens. Fill it under torch.no_grad()")
