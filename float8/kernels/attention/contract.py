"""The cases and controls for a decoding step's attention. Storing a token must be exact."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from float8._compat._torch import tree_leaves, tree_map_only
from float8.contract import oracle
from float8.contract.case import E4M3, FP16, NON_FINITE, REPEAT, SUMS, Case, normal_codes, powers_of_two
from float8.contract.controls import LOST_NAN, LOW_PRECISION, NEIGHBOUR, ROUNDED_IN_CUDA, Bug, patched
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, widened
from float8.kernels.attention.problems import Append, DecodeAttention
from float8.kernels.kernel import Arithmetic, Kernel, Run
from float8.kernels.registry import Operation
from float8.reference.kv_store import Codes, KVStore, Rounded

# The oracle spells out the store's layout by itself.
_BLOCK, _DENSE_SLOTS = 32, 128
_FLOAT32_ULP = 2.0**-23


@dataclass(frozen=True)
class _StoreCase(Case):
    """Its store holds unrelated random values in every slot, so that a wrong slot shows."""

    position: int
    size: int = 128
    is_rounded: bool = True
    batch: int = 2
    heads: int = 2
    capacity: int = 0  # A smaller one than the position needs makes the store wrap around.

    @property
    def slots(self) -> int:
        return self.capacity or (self.position // _BLOCK + 2) * _BLOCK

    def dense_slot(self, position: Any) -> Any:
        if not self.is_rounded:
            return position % self.slots
        return position % _BLOCK + _BLOCK * (position >= _BLOCK) * (1 + position // _BLOCK % 3)

    def normal(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.randn(self.batch, self.heads, *shape, self.size, generator=generator).to(self.dtype)

    def store(self, generator: torch.Generator) -> KVStore:
        def codes() -> Codes:
            shape = self.batch, self.heads, self.slots
            scale = powers_of_two(-9, -7, shape, generator) * (1 + torch.rand(shape, generator=generator))
            return Codes(normal_codes((*shape, self.size), E4M3, generator), scale.bfloat16())

        dense = (self.normal(generator, _DENSE_SLOTS if self.is_rounded else self.slots) for _ in range(2))
        rounded = Rounded(codes(), codes(), self.normal(generator, self.slots // _BLOCK)) if self.is_rounded else None
        return KVStore(next(dense), next(dense), rounded)

    @abc.abstractmethod
    def arguments(self) -> Any:
        """Returns the call, with its tensors on the CPU."""

    def call(self, memory: Memory) -> Any:
        return tree_map_only(Tensor, memory.place, self.arguments())


@dataclass(frozen=True)
class AppendCase(_StoreCase):
    def arguments(self) -> Append:
        generator = self.generator()
        store, key, value = self.store(generator), self.normal(generator), self.normal(generator)
        store.keys[..., ::5] += 100  # as a bias would
        store.values[:, :, self.dense_slot(self.position) ^ 1] = 0
        if self.gate == NON_FINITE:
            key[0, 0, 3], value[1, 1, -1] = math.nan, -math.inf
        return Append(key, value, store, torch.tensor(self.position))

    def outputs(self, run: Run, call: Append) -> Sequence[Tensor]:
        return super().outputs(run, call._replace(store=tree_map_only(Tensor, Tensor.clone, call.store)))

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        key, value, store, _ = tree_map_only(Tensor, widened, self.arguments())
        slot = self.dense_slot(self.position)
        store.keys[:, :, slot], store.values[:, :, slot] = key, value
        if store.rounded and self.position % _BLOCK == _BLOCK - 1:
            keys, values = (each[:, :, slot + 1 - _BLOCK : slot + 1] for each in (store.keys, store.values))
            sums, first = keys, (self.position + 1 - _BLOCK) % self.slots
            for half in (16, 8, 4, 2, 1):  # Each `widened` is one rounding to float32.
                sums = widened(sums[:, :, :half] + sums[:, :, half:])
            mean = widened((sums / _BLOCK).where(sums.isfinite(), 0).float().to(self.dtype))
            store.rounded.means[:, :, first // _BLOCK] = mean[:, :, 0]
            for codes, tokens in ((store.rounded.keys, widened(keys - mean)), (store.rounded.values, values)):
                scale = widened(oracle.fitting_scale(tokens.abs().amax(-1), E4M3).float().bfloat16())
                codes.scale[:, :, first : first + _BLOCK] = scale
                codes.qdata[:, :, first : first + _BLOCK] = oracle.encoded(tokens, scale[..., None], E4M3)
        names = "keys", "values", "key codes", "key scales", "value codes", "value scales", "means"
        return [Expected(name, each) for name, each in zip(names, tree_leaves(store), strict=False) if each is not None]


@dataclass(frozen=True)
class AttentionCase(_StoreCase):
    sharing: int = 4  # query heads for each head of the store
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False

    def arguments(self) -> DecodeAttention:
        generator = self.generator()
        store, query = self.store(generator), self.normal(generator, self.sharing).flatten(1, 2)
        mask = torch.rand(self.batch, self.position + 9, generator=generator) < 0.9
        mask[1:2, : self.position * 2 // 3] = False  # as left padding would
        mask[:, self.position] = True
        mask[2:3] = False
        sinks = torch.randn(query.shape[1], generator=generator).mul(3).to(self.dtype) if self.has_sinks else None
        if self.gate == SUMS:  # All weights are 1 and all values positive, so a short sum stops growing.
            query.zero_()
            store.values.abs_()
            if store.rounded:
                store.rounded.values.qdata.view(torch.uint8).bitwise_and_(0x7F)
        if self.gate == NON_FINITE:
            self._plant_nans(store, mask)
        scale = self.size**-0.5
        return DecodeAttention(query, store, torch.tensor(self.position), mask, sinks, scale, self.softcap, self.window)

    def _plant_nans(self, store: KVStore, mask: Tensor) -> None:
        """Two of the first sequence's heads see a NaN. The second sequence has many, but only in hidden tokens."""
        mask[0, 40] = True
        keys, values = (codes.scale for codes in store.rounded[:2]) if store.rounded else (store.keys, store.values)
        keys[0, 0, 40] = values[0, 1, 40] = math.nan
        hidden = (~mask[1, : self.position]).nonzero()[:, 0]
        keys[1, :, hidden] = values[1, :, hidden] = math.nan
        for dense in (store.keys, store.values):
            dense[1, :, :_BLOCK] = dense[:, :, self.dense_slot(self.position + 1)] = math.nan

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        query, store, _, mask, sinks, scale, *_ = tree_map_only(Tensor, widened, self.arguments())
        positions = torch.arange(max(0, self.position + 1 - (self.window or self.position + 1)), self.position + 1)
        keys, values = (each[:, :, self.dense_slot(positions)] for each in (store.keys, store.values))
        key_sizes = keys.abs()
        if store.rounded:
            is_old = (positions >= _BLOCK) & (positions < (self.position // _BLOCK - 1) * _BLOCK)
            slots = positions[is_old] % self.slots
            centred, values[:, :, is_old] = (q[:, :, slots] * s[:, :, slots, None] for q, s in store.rounded[:2])
            means = store.rounded.means[:, :, slots // _BLOCK]
            keys[:, :, is_old], key_sizes[:, :, is_old] = centred + means, centred.abs() + means.abs()
        is_hidden = (mask[:, positions] == 0)[:, None, :, None]
        values, query = values.masked_fill(is_hidden, 0), query.unflatten(1, (self.heads, -1)) * scale
        scores = query @ keys.mT
        scores = self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores
        weights = scores.exp().masked_fill(is_hidden.mT, 0)
        sink_weights = 1e-300 if sinks is None else sinks.exp().view(self.heads, -1, 1)
        probabilities = weights / (weights.sum(-1, keepdim=True) + sink_weights)
        out, dense = probabilities @ values, torch.finfo(self.dtype)

        # A weight errs by its rounding to 16 bits, and by the float32 sums behind its own score and the others'.
        score_sizes = (query.abs() @ key_sizes.masked_fill(is_hidden, 0).mT).amax(-1, keepdim=True)
        share = dense.eps / 2 + _FLOAT32_ULP * (2 * (self.size + 8) * score_sizes + len(positions) / 16 + 64)
        # Below the smallest normal number, a weight's rounding no longer shrinks with it.
        underflow = dense.eps * dense.smallest_normal * probabilities.amax(-1, keepdim=True) * len(positions) * 8
        bound = share * (probabilities @ values.abs()) + underflow + dense.eps / 2 * (out.abs() + dense.smallest_normal)
        return [Expected("out", out.flatten(1, 2), bound.flatten(1, 2).nan_to_num(0))]


def _both(case: _StoreCase) -> list[_StoreCase]:
    return [case, replace(case, is_rounded=False)]


_CASES: dict[str, Sequence[Case]] = {
    "cache_append": [
        *(AppendCase(position) for position in (0, 31, 32, 63, 100, 127)),
        *(AppendCase(95, size, dtype=dtype) for size in (64, 256) for dtype in (torch.bfloat16, FP16)),
        *_both(AppendCase(415, capacity=160, batch=3, heads=5)),
        *_both(AppendCase(63, gate=NON_FINITE)),
        AppendCase(63, gate=REPEAT),
    ],
    "decode_attention": [
        *(AttentionCase(position) for position in (0, 30, 31, 32, 95, 96, 127, 128)),
        *_both(AttentionCase(1030, batch=3)),
        *_both(AttentionCase(701, 64, sharing=1, has_sinks=True, batch=3)),
        *_both(AttentionCase(333, 256, sharing=2, softcap=2.0)),
        *_both(AttentionCase(333, sharing=19, dtype=FP16, multiprocessors=2)),
        *_both(AttentionCase(2051, 64, sharing=7, window=203, capacity=288, dtype=FP16)),
        AttentionCase(2500, batch=1, heads=1, sharing=8),
        *_both(AttentionCase(205, gate=NON_FINITE)),
        *_both(AttentionCase(517, gate=REPEAT)),
        *_both(AttentionCase(2**17, 64, batch=1, heads=1, sharing=1, gate=SUMS, multiprocessors=1)),
    ],
}

_SUM = "softmax.sums[i / 8][i / 2 % 4][i % 2 * 2 + head]"
_ATTENTION = "cuda_decode_attention"


def _has_old_blocks(case: Any) -> bool:
    return case.is_rounded and case.position > 200


CONTROLS = [
    patched(_ATTENTION, LOW_PRECISION, "decode_attention.cu", f"{_SUM} *= fading", f"{_SUM} = {ROUNDED_IN_CUDA(_SUM)}"),
    patched(
        _ATTENTION,
        NEIGHBOUR.where(_has_old_blocks),
        "decode_attention.cu",
        "a.value_scales[first + score_token(tile, i)]",
        "a.value_scales[first + score_token(tile, i) - BLOCK]",
    ),
    patched(
        _ATTENTION,
        Bug("keys without their mean").where(_has_old_blocks),
        "decode_attention.cu",
        "of_means[i % 2]);",
        "0.f);",
    ),
    patched(
        _ATTENTION, Bug("a token from the future"), "decode_attention.cu", "<= splits.newest", "<= splits.newest + 1"
    ),
    patched(_ATTENTION, LOST_NAN, "join_splits.cu", "narrow(sum / total)", "narrow(fmaxf(sum / total, -1e4f))"),
    patched(
        _ATTENTION,
        Bug("a forgotten sink").where(lambda case: case.has_sinks),
        "join_splits.cu",
        "total = exp2f(sink - highest)",
        "total = 1e-30f",
    ),
    patched(
        "cuda_cache_append",
        Bug("a mean that is stored but not taken out").where(lambda case: case.position == 63),
        "cache_append.cu",
        "round_block(a.keys + start, means,",
        "round_block(a.keys + start, nullptr,",
    ),
]


def cases(operation: Operation, kernel: Kernel, every_tiling: bool) -> Sequence[Case]:
    return _CASES[operation.name]
