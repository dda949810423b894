"""The reference for stochastic rounding. Users' results depend on their seeds, so these bytes never change.

Element i of a tensor, counted in row-major order, takes 16 bits from Philox4x32-10 with the seed as its key and
i // 8 as its counter: half `i % 2` (low first) of word `i % 8 // 2`.
"""

import torch
from torch import Tensor

from float8.recipe import FORMATS

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_CHUNK = 2**18


def philox(counter: Tensor, seed: Tensor) -> Tensor:
    """Returns four 32-bit words [..., 4] for each int64 counter, under an int64 seed."""
    zeros = torch.zeros_like(counter)
    c0, c1, c2, c3 = counter & _WORD, (counter >> 32) & _WORD, zeros, zeros
    key0, key1 = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(_ROUNDS):
        # The int64 products wrap, which keeps all 64 bits. Only the words that get multiplied need masking.
        p0, p1 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = ((p1 >> 32) ^ c1 ^ key0) & _WORD, p1, ((p0 >> 32) ^ c3 ^ key1) & _WORD, p0
        key0, key1 = key0 + _KEY_STEPS[0], key1 + _KEY_STEPS[1]
    return torch.stack((c0, c1 & _WORD, c2, c3 & _WORD), dim=-1)


def random_bits(seed: Tensor, first_index: int, count: int) -> Tensor:
    """Returns 16 random bits, as int32, for each of `count` consecutive elements."""
    counters = torch.arange(first_index // 8, (first_index + count + 7) // 8, device=seed.device)
    halves = philox(counters, seed).to(torch.int32).view(torch.int16).flatten()
    return halves[first_index % 8 :][:count].to(torch.int32) & 0xFFFF


def round_with(values: Tensor, dtype: torch.dtype, random: Tensor) -> Tensor:
    """Rounds float32 values to fp8 codes, by adding the random bits below the last kept bit and truncating."""
    fmt = FORMATS[dtype]
    dropped = 23 - fmt.mantissa_bits
    smallest_normal = 2.0 ** (1 - fmt.exponent_bias)

    # Adding the smallest normal number turns a subnormal's fraction of it into mantissa bits.
    magnitude = values.abs().clamp_(max=fmt.largest)
    lift = (magnitude < smallest_normal).to(torch.int32)
    bits = (magnitude + lift * smallest_normal).view(torch.int32) - ((lift + (127 - fmt.exponent_bias)) << 23)
    # The half step centres the noise, so a value within a few float32 ulps of an fp8 value always gives that one.
    codes = (bits + ((2 * random + 1) << (dropped - 17))) >> dropped

    negative = values.view(torch.int32) < 0
    if dtype == torch.float8_e4m3fnuz:
        negative &= codes != 0  # its negative zero is the NaN code
    codes |= negative.to(torch.int32) << 7
    return codes.masked_fill_(values.isnan(), fmt.nan_code).to(torch.uint8)


def stochastic_round(x: Tensor, dtype: torch.dtype, seed: Tensor, first_index: int = 0) -> Tensor:
    """Rounds each value to one of its two fp8 neighbours, the nearer one more often. Overflow and inf saturate."""
    flat = x.reshape(-1)
    codes = torch.empty(flat.shape, dtype=torch.uint8, device=x.device)
    for start in range(0, len(flat), _CHUNK):
        values = flat[start : start + _CHUNK].float()
        codes[start : start + _CHUNK] = round_with(values, dtype, random_bits(seed, first_index + start, len(values)))
    return codes.view(x.shape).view(dtype)
