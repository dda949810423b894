"""The cases and controls for attention in eight bits. The oracle rounds by itself, and must find the same codes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from float8.contract import oracle
from float8.contract.case import BF16, E4M3, FP16, NON_FINITE, REPEAT, SUMS, Case, powers_of_two
from float8.contract.controls import DROPPED_TAIL, LOST_NAN, LOW_PRECISION, NEIGHBOUR, ROUNDED_IN_CUDA, Bug, patched
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, Operand, widened
from float8.contract.survey import SpeedCase
from float8.kernels.kernel import Arithmetic, Kernel
from float8.kernels.registry import Operation
from float8.kernels.runtime.device import Device
from float8.kernels.sdpa import TORCH, cuda
from float8.kernels.sdpa.problem import Sdpa
from float8.kernels.specs import TensorSpec, contiguous_strides

_TILE = 128
_FLOAT32_ULP = 2.0**-23


@dataclass(frozen=True)
class SdpaCase(Case):
    """Its layout is "plain", "tokens_first" as after a model's transpose, or "odd", which is unaligned."""

    queries: int
    keys: int
    size: int = 128
    batch: int = 1
    key_heads: int = 1
    sharing: int = 1  # query heads for each head of the keys
    hiding: str = ""  # "causal", "padding" of keys, "shared" for one such row, or "any" for a row for each query
    has_sink: bool = False  # whether the first key's probability dwarfs each of the others
    query_spread: float = 2.0
    outlier: float = 1.0  # how many times larger every 150th key is

    def arguments(self) -> Sdpa:
        generator = self.generator()

        def normal(heads: int, tokens: int) -> Tensor:
            return torch.randn(self.batch, heads, tokens, self.size, generator=generator)

        query = normal(self.key_heads * self.sharing, self.queries) * self.query_spread
        key = normal(self.key_heads, self.keys) * powers_of_two(-1, 0, (self.keys, 1), generator)
        key[:, :, 100::150] *= self.outlier
        key += 4 * normal(self.key_heads, 1)
        value = normal(self.key_heads, self.keys) * powers_of_two(-4, 4, (self.size,), generator)
        if self.gate == SUMS:  # All weights are equal and all values positive, so a short sum stops growing.
            query, key, value = query * 0, key.sign(), value.abs()
        if self.has_sink:
            query, key = query.sign().abs(), key * 0
            key[:, :, 0], value[:, :, 0], value[:, :, 1:] = 15 / self.size**0.5, 0, 1
        key = (key * 16).round() / 16  # Sums of these are exact in any order.
        mask = self._mask(generator)
        if mask is not None:
            is_padding = ~mask.any(1)[:, None, :, None]
            key, value = (self._padded(each, is_padding) for each in (key, value))
        if self.gate == NON_FINITE:
            query[0, 0, 3, 5], key[0, 1, -1, 7], value[1, 0, -1, 9] = math.nan, math.inf, math.nan
        query, key, value = (each.to(self.dtype) for each in (query, key, value))
        return Sdpa(query, key, value, mask, self.hiding == "causal", self.size**-0.5)

    def _mask(self, generator: torch.Generator) -> Tensor | None:
        if self.hiding in ("", "causal"):
            return None
        shape = 1 if self.hiding == "shared" else self.batch, self.queries if self.hiding == "any" else 1, self.keys
        mask = torch.rand(shape, generator=generator) < 0.8
        mask[0, :, : self.keys * 2 // 3] = False  # as left padding would
        mask[:, :, -1] = True
        mask[:, 1:2] = mask[2:3] = False
        return mask

    def _padded(self, tokens: Tensor, is_padding: Tensor) -> Tensor:
        return tokens.masked_fill(is_padding, math.nan)

    def call(self, memory: Memory) -> Sdpa:
        def place(tokens: Tensor) -> Tensor:
            if self.layout == "tokens_first":
                return memory.place(tokens.transpose(1, 2)).transpose(1, 2)
            return memory.place(tokens, self.layout)

        query, key, value, mask, is_causal, scale = self.arguments()
        mask = None if mask is None else memory.place(mask)
        return Sdpa(place(query), place(key), place(value), mask, is_causal, scale)

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        query, key, value, mask, is_causal, scale = self.arguments()
        is_seen = torch.ones(self.batch, self.queries, self.keys, dtype=torch.bool)
        is_seen = is_seen.tril() if is_causal else is_seen if mask is None else is_seen & mask
        out, bound = (torch.zeros(query.shape, dtype=torch.float64) for _ in range(2))
        for sequence, head in itertools.product(range(self.batch), range(query.shape[1])):
            keys, values = (widened(each[sequence, head // self.sharing]) for each in (key, value))
            result = self.attend(widened(query[sequence, head]), keys, values, is_seen[sequence], scale, arithmetic)
            out[sequence, head], bound[sequence, head] = result
        dense = torch.finfo(self.dtype)
        return [
            Expected("out", out, (bound + dense.eps / 2 * (out.abs() + bound + dense.smallest_normal)).nan_to_num(0))
        ]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, is_seen: Tensor, scale: float, arithmetic: Arithmetic
    ) -> tuple[Tensor, Tensor]:
        """Returns one head's result, and its bound before the last rounding."""
        narrow, is_real = cuda.narrow_format(arithmetic), is_seen.any(0)[:, None]
        key, value = key.where(is_real, 0), value.where(is_real, 0)
        centred = widened(key - widened(key.sum(0) / is_real.sum().clamp(min=1))).where(is_real, 0)
        key_groups = torch.arange(self.keys) // _TILE * 4 + torch.arange(self.keys) // 2 % 4
        scores = (
            _in_int8(query, torch.arange(self.queries)) @ _in_int8(centred, key_groups).T * scale / 16
        ).masked_fill(~is_seen, -math.inf)
        scaled, value_scales = _scaled(value, value.abs().amax(0, keepdim=True), 448)
        codes = _rounded(scaled, narrow)

        tops = torch.cat([tile.amax(1, keepdim=True).expand_as(tile) for tile in scores.split(_TILE, 1)], dim=1)
        tops = tops.clamp(min=-1e300)
        probabilities, units = 256 * (scores - tops).exp(), (tops - tops.amax(1, keepdim=True)).exp()
        # Float32 gives a probability only to this share, which may tip its rounding either way.
        doubt = 16 * _FLOAT32_ULP * (8 + scores.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True))
        low, high = (_rounded(probabilities * (1 + side * doubt), narrow) for side in (-1, 1))
        units /= ((low + high) / 2 * units).sum(1, keepdim=True).clamp(min=1e-300)
        codes = torch.nn.functional.pad(codes, (0, 1), value=1)  # The total is one more channel's sum.
        means = ((low + high) / 2 * units @ codes)[:, :-1].clamp(-448, 448)
        out = (means * value_scales).masked_fill(~is_seen.any(1, keepdim=True), 0)

        share = doubt + _FLOAT32_ULP * (_TILE + 8 * math.ceil(self.keys / _TILE))
        error = ((high - low) / 2 + share * high) * units @ codes.abs() + 2.0**-20
        if arithmetic.fp8_run:
            smallest = torch.finfo(E4M3).smallest_normal
            operands = Operand(high, units, smallest), Operand(codes.T, torch.ones_like(codes.T), smallest)
            error += oracle.fp8_core_error(*operands, arithmetic.fp8_run)
        of_sums, of_total = error[:, :-1], error[:, -1:]
        return out, (of_sums + means.abs() * of_total) / (1 - of_total) * value_scales


@dataclass(frozen=True)
class UnroundedCase(SdpaCase):
    """A case for torch's attention, which rounds only its probabilities, to 16 bits."""

    def _padded(self, tokens: Tensor, is_padding: Tensor) -> Tensor:
        return tokens

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, is_seen: Tensor, scale: float, arithmetic: Arithmetic
    ) -> tuple[Tensor, Tensor]:
        probabilities = (query @ key.T * scale).masked_fill(~is_seen, -math.inf).softmax(1)
        return probabilities @ value, torch.finfo(self.dtype).eps * probabilities @ value.abs()


def _scaled(values: Tensor, amax: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Each `widened` is one rounding to float32."""
    amax = amax.clamp(min=2.0**-100)
    amax = amax.where(amax.isfinite(), math.nan)
    return widened(values * widened(largest / amax)), amax / largest


def _in_int8(tokens: Tensor, groups: Tensor) -> Tensor:
    """The tokens of a group share a scale, which those far below the largest divide by a power of two."""
    channels = torch.arange(tokens.shape[1])
    for bit in (1, 2, 4, 8):
        tokens = widened(tokens[:, channels ^ bit] + tokens * torch.where(channels & bit > 0, -1, 1))
    own = tokens.abs().amax(1)
    shared = tokens.new_zeros(len(tokens) + 3).scatter_reduce(0, groups, own, "amax")[groups]
    gains = 2 ** (shared / own).log2().floor().clamp(max=9)
    scaled, scales = _scaled(tokens, (shared / gains.where(gains >= 4, 1))[:, None], 127)
    return scaled.round() * scales


def _rounded(values: Tensor, narrow: torch.dtype) -> Tensor:
    return oracle.rounded(values, narrow) if narrow == E4M3 else widened(values.float().to(narrow))


_CASES = [
    *(SdpaCase(queries, keys) for queries, keys in ((1, 1), (193, 127), (64, 128), (129, 131), (17, 900))),
    SdpaCase(200, 300, 64, batch=2, key_heads=2, sharing=3, layout="tokens_first"),
    SdpaCase(70, 2200, 64, dtype=FP16, layout="odd"),
    *(SdpaCase(queries, keys, hiding="causal") for queries, keys in ((390, 390), (140, 400), (400, 140))),
    SdpaCase(800, 800, 64, sharing=2, hiding="causal", dtype=FP16, layout="tokens_first"),
    SdpaCase(140, 140, hiding="causal", query_spread=2.0**-30),
    SdpaCase(300, 300, hiding="causal", outlier=50),
    SdpaCase(40, 700, 64, query_spread=2.0**-10, outlier=4000),
    SdpaCase(70, 421, batch=3, key_heads=2, hiding="padding"),
    SdpaCase(33, 260, 64, batch=2, hiding="shared", layout="tokens_first"),
    SdpaCase(201, 391, batch=3, sharing=2, hiding="any", dtype=FP16),
    SdpaCase(16, 2**15, 64, has_sink=True),
    SdpaCase(70, 300, batch=2, key_heads=2, hiding="padding", gate=NON_FINITE),
    SdpaCase(400, 1100, key_heads=2, gate=REPEAT),
    SdpaCase(130, 300, 64, batch=2, hiding="any", gate=REPEAT),
    SdpaCase(2, 200_000, 64, gate=SUMS),
]
_OF_TORCH = [
    UnroundedCase(200, 300, 64, batch=2, key_heads=2, sharing=3, layout="tokens_first"),
    UnroundedCase(140, 400, hiding="causal", dtype=FP16),
    UnroundedCase(70, 421, batch=2, sharing=2, hiding="padding"),
]

_SOFTMAX = "sdpa_softmax.cuh"
_FUTURE_KEY = Bug("a key from the future").where(lambda case: case.hiding == "causal")
_FAINT_HIDING = Bug("hidden keys among tiny scores").where(lambda case: case.hiding and case.query_spread < 1)
_COARSE_KEYS = Bug("keys that an outlier rounds away").where(lambda case: case.outlier > 1)
_SCALED_PADDING = Bug("padding in a scale").where(lambda case: case.hiding == "padding")
_KEPT_MEAN = Bug("keys that keep their mean").where(lambda case: case.keys > 1)
_LOST_TAIL = Bug("one scale for a whole row's probabilities").where(lambda case: case.has_sink)
_BUGS = [
    (LOW_PRECISION, _SOFTMAX, "sums[first + i], factors", ROUNDED_IN_CUDA("sums[first + i]") + ", factors"),
    (LOST_NAN, "sdpa_tile.cuh", "power_of_two(-100)) : not_a_number()", "power_of_two(-100)) : 1.f"),
    (
        NEIGHBOUR.where(lambda case: case.keys > 1),
        "round_keys_and_values.cu",
        "key_scales[own_scale()]",
        "key_scales[own_scale() ^ 1]",
    ),
    (DROPPED_TAIL.where(lambda case: case.keys == 131), _SOFTMAX, "max(end % 8 - 2 * lane, 0)", "0"),
    (_FUTURE_KEY, _SOFTMAX, "first_query + row + 1", "first_query + row + 2"),
    (_FAINT_HIDING, _SOFTMAX, "shift = max(0,", "shift = 0 * max(0,"),
    (_COARSE_KEYS, "round_keys_and_values.cu", "doublings >= 2", "false"),
    (_SCALED_PADDING, "sdpa_rounding.cuh", "!a.is_real ||", "true ||"),
    (_KEPT_MEAN, "round_keys_and_values.cu", "-= means[", "-= 0.f * means["),
]
CONTROLS = [patched(kernel.name, *bug) for kernel in cuda.KERNELS for bug in _BUGS]
# Float16 has the range to do without a scale for each tile.
CONTROLS += [
    patched(kernel.name, _LOST_TAIL, _SOFTMAX, "DEEPEST = 56.f", "DEEPEST = 0.f")
    for kernel in cuda.KERNELS
    if kernel.arithmetic.fp8_run
]


def cases(operation: Operation, kernel: Kernel, every_tiling: bool) -> Sequence[Case]:
    return _OF_TORCH if kernel is TORCH else _CASES


def speed_cases(operation: Operation, device: Device) -> Iterator[SpeedCase]:
    """The shorter ones show where the kernels begin to gain on torch. A CPU has only the reference."""
    sizes = (1024, 1024, 128), (2048, 2048, 128), (4608, 4608, 128), (4096, 4096, 64), (16384, 512, 128)
    for (queries, keys, size), is_causal in itertools.product(sizes if device.capability else (), (False, True)):
        shapes = (1, 24, queries, size), (1, 24, keys, size)
        query, key = (TensorSpec(shape, contiguous_strides(shape), BF16, device) for shape in shapes)
        if queries == keys or not is_causal:
            label = f"24 heads of {size}, {queries} x {keys}{', causal' if is_causal else ''}"
            yield SpeedCase(label, Sdpa(query, key, key, None, is_causal, size**-0.5))
