"""Runs a model's decoding steps from a CUDA graph, which is kept between calls for as long as it fits."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from float8._compat import _torch, _transformers
from float8.generation import cuda_graphs
from float8.generation.cache import PLAIN_LAYERS, KVCache, StoredLayer, window_of
from float8.generation.fingerprint import fingerprint
from float8.generation.refusals import Unsupported, refuse_model
from float8.generation.step import Step, compiled_layers, stand_in_for
from float8.generation.trial import try_step
from float8.kernels.attention import APPEND, DECODE_ATTENTION
from float8.kernels.attention.problems import Append, DecodeAttention
from float8.kernels.kernel import aligned
from float8.recipe import count_blocks

# A call may allow far more tokens than it makes. So room is made for only so many more, or a quarter of all, at a time.
_TOKENS_AHEAD = 1024
_ROOM_MULTIPLE = 64
# While one thread records a graph, torch lets no other draw random numbers on that GPU.
RECORDING = threading.RLock()


@dataclasses.dataclass
class _Kept:
    """What one call leaves for the next. It refers neither to the model nor to a cache of the user's."""

    key: Any
    layers: list[StoredLayer] = dataclasses.field(default_factory=list)  # These stand in for a DynamicCache.
    step: Any = None
    replay: Any = None
    stores: Any = None  # as the graph has fixed them
    way: str = ""


KEPT: weakref.WeakKeyDictionary[nn.Module, _Kept] = weakref.WeakKeyDictionary()


class Decoder:
    """The steps of one call. Making it raises Unsupported, before anything has changed, if they cannot be recorded."""

    def __init__(self, model: Any, cache_name: str, cache: Any, batch: int, compiles: bool) -> None:
        if type(cache) not in (DynamicCache, KVCache) or cache.offloading:
            raise Unsupported("the call has no cache" if cache is None else "the call's cache is fixed or offloaded")
        self._model, self._cache_name, self._cache, self._compiles = model, cache_name, cache, compiles
        key = batch, compiles, fingerprint(model)
        kept = KEPT.pop(model, None)  # Another thread that calls meanwhile makes its own.
        if kept is None or kept.key != key:
            kept = _Kept(key)
            refuse_model(model)
            layers = DynamicCache(config=model.config).layers
            if others := [type(layer).__name__ for layer in layers if type(layer) not in PLAIN_LAYERS]:
                raise Unsupported(f"the model's cache has a {others[0]}")
            with _ordinary_tensors(), RECORDING:
                try_step(model, batch, cache_name, len(layers))
        self._kept = kept

    @property
    def way(self) -> str:
        return self._kept.way or "a CUDA graph, of which the call needed no step"

    def start(self, mask: Tensor | None, position_ids: Tensor, most_steps: int, keeps_cache: bool) -> None:
        """Takes over once the prompt is in the cache. Unless it `keeps_cache`, that cache's memory is freed."""
        key = *self._kept.key[:-1], fingerprint(self._model)
        if key != self._kept.key:  # The prompt's forward has changed the model, as by making a longer table.
            self._kept = _Kept(key)
        self._start = self._cache.get_seq_length()
        self._mask, self._position_ids, self._end = mask, position_ids[:, -1:] + 1, self._start + most_steps
        self._steps = self._room = 0
        self._layers, self._keeps_cache = self._cache.layers, keeps_cache
        if type(self._cache) is KVCache:
            self._kept.layers = []
            return
        windows = [window_of(layer) for layer in self._cache.layers]
        if windows != [window_of(layer) for layer in self._kept.layers]:
            self._kept.layers = [StoredLayer(window, is_rounded=False) for window in windows]
        self._layers = self._kept.layers
        for own, theirs in zip(self._layers, self._cache.layers, strict=True):
            if own.store is None:
                own.lazy_initialization(theirs.keys, theirs.values)
            own.reserve(self._wanted_room())
            own.restart_at(self._start - theirs.keys.shape[2])
            own.write(theirs.keys, theirs.values)
            if not keeps_cache:
                theirs.keys = theirs.values = None

    def step(self, tokens: Tensor) -> Tensor:
        """Queues a step, and returns its logits. The next step overwrites them."""
        if self._start + self._steps >= self._room:
            with _ordinary_tensors():
                self._make_room(tokens)
        step = self._kept.step
        step.tokens.copy_(tokens[:, None])
        logits = self._kept.replay()
        step.position += 1
        step.position_ids += 1
        self._steps += 1
        return logits

    def finish(self, steps: int) -> None:
        """Leaves the cache as so many steps leave it, though one more may have run."""
        for layer in self._layers:
            layer.advance(self._steps)
            layer.crop(steps - self._steps)
        if self._layers is self._kept.layers and self._keeps_cache and steps:
            for own, theirs in zip(self._layers, self._cache.layers, strict=True):
                first = max(self._start, own.first_visible)
                theirs.update(*own.read(first))
                if first > self._start:  # These have already left the layer's window.
                    theirs.cumulative_length += first - self._start

    def keep(self) -> None:
        """Leaves the graph for the next call."""
        cuda_graphs.fetch_later(self._position_ids)()  # The next call may come on another stream.
        KEPT[self._model] = self._kept

    def _wanted_room(self) -> int:
        length = self._start + self._steps
        wanted = min(self._end, length + max(_TOKENS_AHEAD, length // 4))
        return count_blocks(wanted, _ROOM_MULTIPLE) * _ROOM_MULTIPLE

    def _make_room(self, tokens: Tensor) -> None:
        kept, room = self._kept, self._wanted_room()
        for layer in self._layers:
            layer.reserve(room)
        stores = [(window_of(layer), _torch.tree_map_only(Tensor, _place_of, [*layer.store])) for layer in self._layers]
        if kept.replay is None or kept.stores != stores or kept.step.room < room:
            kept.replay, kept.stores, kept.step = None, stores, Step(len(tokens), room, tokens.device)
        step, self._room = kept.step, kept.step.room
        step.tokens.copy_(tokens[:, None])
        step.position.fill_(self._start + self._steps)
        step.position_ids.copy_(self._position_ids + self._steps)
        step.attention_mask.fill_(True)
        if self._mask is not None:
            step.attention_mask[:, : self._start] = self._mask
        if kept.replay is None:
            with RECORDING:
                kept.replay, kept.way = self._record()

    def _record(self) -> tuple[Callable[[], Tensor], str]:
        step, stand_in, way = self._kept.step, stand_in_for(self._model), "a CUDA graph"
        # transformers' own "sdpa" applies no soft cap.
        attend = functools.partial(_attend, self._layers, step, _transformers.attention_of(self._model) != "sdpa")
        forward = functools.partial(step.forward, stand_in, self._cache_name, len(self._layers), attend)
        if self._compiles:
            try:
                with compiled_layers(stand_in):
                    return cuda_graphs.record(forward, step.tokens.device), f"{way} of compiled layers"
            except (_torch.CompilerError, _torch.RecompileLimitError) as error:
                way += ", with layers that torch.compile did not take: " + str(error).partition("\n")[0]
        return cuda_graphs.record(forward, step.tokens.device), way


def _attend(
    layers: list[StoredLayer],
    step: Step,
    applies_softcap: bool,
    index: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    store, window = layers[index].store, window_of(layers[index])
    own_query, own_key, own_value = (aligned(each.to(store.keys.dtype)) for each in (query, key, value))
    APPEND(Append(own_key, own_value, store, step.position))
    options = scale, softcap if applies_softcap else None, window
    sinks = None if sinks is None else sinks.contiguous()
    return DECODE_ATTENTION(DecodeAttention(own_query, store, step.position, mask, sinks, *options)).to(query.dtype)


def _place_of(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.dtype


@contextlib.contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """Makes tensors that a later call can write to, whether or not this one is in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield
