"""A decoding step's attention: storing the new token, and attending over the store."""

from typing import Any

import torch
from torch import Tensor

from float8._compat._torch import tree_map_only
from float8.kernels import proof
from float8.kernels.attention import cuda
from float8.kernels.attention.problems import SAMPLE_CAPACITY, Append, DecodeAttention
from float8.kernels.kernel import Kernel, never_refuses, torch_kernel
from float8.kernels.registry import Operation
from float8.reference import attention, kv_store
from float8.reference.kv_store import KVStore


def _check(store: Any, *tokens: Any) -> None:
    """Kernels take raw addresses, so nothing after this would notice a token that does not fit its store."""
    for token, stored in zip(tokens, store, strict=False):
        batch, heads, _, size = stored.shape
        if (token.shape[::2], token.dtype, token.device) != ((batch, size), stored.dtype, stored.device) or (
            token.shape[1] % heads
        ):
            found, wanted = (f"{list(each.shape)} of {each.dtype} on {each.device}" for each in (token, stored))
            raise RuntimeError(f"a token {found} does not fit a cache {wanted}")


def _random_call(sample: Any) -> Any:
    """Returns a call whose store is full, so that its newest token completes a block."""
    generator = torch.Generator().manual_seed(0)
    call = proof.random_call(sample, generator)
    specs = (each.new(*each.shape[:2], SAMPLE_CAPACITY, each.shape[3]) for each in sample.store[:2])
    keys, values = (proof.random_call(spec, generator) for spec in specs)
    kv_store.write(call.store, keys, values, 0)
    return call._replace(position=torch.full_like(call.position, SAMPLE_CAPACITY - 1))


class _AppendOperation(Operation):
    """Its kernels write to the store, and return it."""

    def describe(self, specs: Append) -> Append:
        _check(specs.store, specs.key, specs.value)
        return specs

    def example(self, kernel: Kernel, sample: Append) -> tuple[Append, KVStore]:
        call = _random_call(sample)
        return call, _append(tree_map_only(Tensor, Tensor.clone, call))


class _AttentionOperation(Operation):
    def describe(self, specs: DecodeAttention) -> DecodeAttention:
        _check(specs.store, specs.query)
        return specs

    def example(self, kernel: Kernel, sample: DecodeAttention) -> tuple[DecodeAttention, Tensor]:
        call = _random_call(sample)
        return call, attention.decode_attention(*call)


def _append(call: Append) -> KVStore:
    kv_store.append(*call)
    return call.store


APPEND = _AppendOperation(
    "cache_append",
    [cuda.APPEND, Kernel("reference_cache_append", never_refuses, lambda problem: _append)],
    f"{__name__}.contract",
)
DECODE_ATTENTION = _AttentionOperation(
    "decode_attention",
    [cuda.DECODE_ATTENTION, torch_kernel("reference_decode_attention", attention.decode_attention)],
    f"{__name__}.contract",
)
