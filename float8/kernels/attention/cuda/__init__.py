"""Launches cache_append.cu, and decode_attention.cu with join_splits.cu."""

import math
from typing import Any

import torch
from torch import Tensor

from float8.kernels.attention.problems import Append, DecodeAttention
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.recipe import count_blocks
from float8.reference.kv_store import BLOCK, FP8, KVStore

_HEAD_SIZES = (64, 128, 256)
_APPEND_THREADS, _ATTENTION_THREADS = 256, 128
_HEADS_PER_BLOCK = 8  # of decode_attention.cu
_MOST_SPLITS = 64
_MOST_TOKENS = 2**30
_ROUNDED_FIELDS = "key_codes", "key_scales", "value_codes", "value_scales", "means"


def refusal(p: Any) -> str | None:
    keys, values, _ = p.store
    if reason := compiler.refusal(keys.device):
        return reason
    if keys.dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 or float16, not {keys.dtype}"
    if keys.shape[3] not in _HEAD_SIZES or values.shape != keys.shape:
        return f"needs keys and values of one size in {_HEAD_SIZES}, not {keys.shape[3]} and {values.shape[3]}"
    return None if p.store.capacity <= _MOST_TOKENS else "takes at most 2^30 tokens"


def _variant(name: str, store: Any, **macros: int) -> compiler.Variant:
    keys = store.keys
    return compiler.variant(name, DENSE=keys.dtype, FP8=FP8, HEAD=keys.shape[3], ROUNDED=bool(store.rounded), **macros)


def _addresses(store: KVStore, position: Tensor) -> dict[str, int]:
    """Returns the fields of the struct Store that change from call to call."""
    fields = {"keys": store.keys.data_ptr(), "values": store.values.data_ptr(), "position": position.data_ptr()}
    if store.rounded is None:
        return fields | dict.fromkeys(_ROUNDED_FIELDS, 0)
    parts = *store.rounded.keys, *store.rounded.values, store.rounded.means
    return fields | {field: part.data_ptr() for field, part in zip(_ROUNDED_FIELDS, parts, strict=True)}


def plan_append(p: Append) -> Run:
    launch = Launch(_variant("cache_append", p.store), p.key.device, math.prod(p.key.shape[:2]), _APPEND_THREADS)
    pack = compiler.struct_of("cache_append.cu").packer(blocks=p.store.capacity // BLOCK)

    def run(call: Append) -> KVStore:
        launch(pack(**_addresses(call.store, call.position), key=call.key.data_ptr(), value=call.value.data_ptr()))
        return call.store

    return run


def plan_attention(p: DecodeAttention) -> Run:
    (batch, query_heads, size), heads, device = p.query.shape, p.store.keys.shape[1], p.query.device
    needs_more_registers = size == 256 or p.softcap is not None or device.capability >= 100
    resident = 2 if needs_more_registers else 3
    rows = batch * heads * count_blocks(query_heads // heads, _HEADS_PER_BLOCK)
    # The store's capacity has no part in this, so the results never depend on it.
    splits = min(_MOST_SPLITS, max(1, resident * device.multiprocessors // rows))
    variant = _variant("decode_attention", p.store, RESIDENT=resident, HAS_SOFTCAP=p.softcap is not None)
    attend = Launch(variant, device, rows * splits, _ATTENTION_THREADS)
    join = Launch(compiler.variant("join_splits", DENSE=p.query.dtype, HEAD=size), device, batch * query_heads, size)
    shared: dict[str, Any] = {"splits": splits, "window": p.window or _MOST_TOKENS, "query_heads": query_heads}
    pack = compiler.struct_of("decode_attention.cu").packer(
        **shared,
        blocks=p.store.capacity // BLOCK,
        heads=heads,
        mask_stride=p.mask.strides[0],
        scale=p.scale,
        softcap=p.softcap or 0.0,
    )
    pack_join = compiler.struct_of("join_splits.cu").packer(**shared)
    allocate_partials = allocator(device, (batch, query_heads, splits, size + 2), torch.float32)
    allocate = allocator(device, p.query.shape, p.query.dtype)

    def run(call: DecodeAttention) -> Tensor:
        partials, out, addresses = allocate_partials(), allocate(), _addresses(call.store, call.position)
        attend(pack(**addresses, query=call.query.data_ptr(), mask=call.mask.data_ptr(), partials=partials.data_ptr()))
        sinks = 0 if call.sinks is None else call.sinks.data_ptr()
        join(pack_join(partials=partials.data_ptr(), position=addresses["position"], sinks=sinks, out=out.data_ptr()))
        return out

    return run


def _attention_refusal(p: DecodeAttention) -> str | None:
    return refusal(p) or (
        None if p.sinks is None or p.sinks.dtype == p.query.dtype else "needs sinks in the query's dtype"
    )


APPEND = Kernel("cuda_cache_append", refusal, plan_append)
DECODE_ATTENTION = Kernel("cuda_decode_attention", _attention_refusal, plan_attention, is_exact=False)
