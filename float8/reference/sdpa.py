"""Scaled dot product attention in eight bits: int8 for queries and keys, and fp8 for probabilities and values."""

import itertools
import math

import torch
from torch import Tensor

TILE = 128  # keys whose probabilities share a scale
ROTATED = 16  # channels that one Hadamard matrix mixes
_LARGEST_PROBABILITY, _LARGEST_VALUE, _LARGEST_INTEGER = 256.0, 448.0, 127.0
_SMALLEST_AMAX = 2.0**-100
_MOST_FINER_BITS = 9
_SCORES_AT_A_TIME = 2**22


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    narrow: torch.dtype = torch.float8_e4m3fn,
) -> Tensor:
    """Attends with rounded operands and float32 sums. It never waits for the device.

    Keys that no query sees are padding, and take no part in any scale. A query that sees no key gives zeros.

    Args:
        query: [batch, heads, queries, size]. Neighbouring heads share a head of the keys and values.
        mask: [batch or 1, queries or 1, keys], true where a key is seen.
        is_causal: query i sees keys 0 to i.
        narrow: the format of probabilities and values. It is float16 on a GPU that has no fast fp8 product.
    """
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    query_positions, key_positions = (torch.arange(length, device=query.device) for length in (queries, keys))
    mask = (key_positions >= 0 if mask is None else mask).expand(batch, queries, keys)
    out, rows_at_a_time = empty_result(query), max(1, _SCORES_AT_A_TIME // keys)
    for sequence, head in itertools.product(range(batch), range(heads)):
        if head == 0:
            is_real = key_positions < queries if is_causal else mask[sequence].any(0)
        if head % (sharing := heads // key.shape[1]) == 0:
            key_codes, key_scales = _round_keys(key[sequence, head // sharing], is_real)
            value_codes, value_scales = _round_values(value[sequence, head // sharing], is_real, narrow)
        for start in range(0, queries, rows_at_a_time):
            rows = slice(start, start + rows_at_a_time)
            scaled_queries, query_scales = _scaled(_rotated(query[sequence, head, rows].float()), 1, _LARGEST_INTEGER)
            scores = scaled_queries.round() @ key_codes.T * (key_scales * (query_scales * (scale / ROTATED)))
            is_seen = key_positions <= query_positions[rows, None] if is_causal else mask[sequence, rows]
            sums, totals = _weigh(scores.masked_fill(~is_seen, -math.inf), value_codes, narrow)
            # The sums' own error must not take a mean beyond the largest value, where it could overflow.
            means = (sums / totals).clamp(-_LARGEST_VALUE, _LARGEST_VALUE)
            out[sequence, head, rows] = (means * value_scales).masked_fill(totals == 0, 0)
    return out


def result_strides(shape: tuple[int, ...], query_strides: tuple[int, ...]) -> tuple[int, ...]:
    """Orders heads and tokens as the query does, like torch, so that a model's next reshape copies nothing."""
    _, heads, queries, size = shape
    if query_strides[1] < query_strides[2]:
        return heads * queries * size, size, heads * size, 1
    return heads * queries * size, queries * size, size, 1


def empty_result(query: Tensor) -> Tensor:
    return query.new_empty_strided(query.shape, result_strides(query.shape, query.stride()))


def _round_keys(keys: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 codes as floats, and each key's scale.

    The mean is taken out first. That moves all of a query's scores alike, which the softmax ignores. A tile has four
    scales, with which its pairs of keys take turns. So all the scores that one thread of a GPU holds have the same.
    """
    (count, size), keys = keys.shape, keys.float().where(is_real[:, None], 0)
    centred = (keys - keys.sum(0) / is_real.sum().clamp(min=1)).where(is_real[:, None], 0)
    pairs = torch.nn.functional.pad(_rotated(centred), (0, 0, 0, -count % TILE)).view(-1, TILE // 8, 4, 2, size)
    scaled, scales = _scaled(pairs, (1, 3, 4), _LARGEST_INTEGER)
    gains = 1 << _finer_bits(pairs.abs().amax(4, keepdim=True), _amax(pairs, (1, 3, 4)))
    return (scaled * gains).round().view(-1, size)[:count], (scales / gains).flatten()[:count]


def _finer_bits(own_amax: Tensor, shared_amax: Tensor) -> Tensor:
    """Returns how often a key is doubled, so that an outlier which shares its scale does not round it away.

    Within a factor of four it is left alone, since the kernels are faster on tiles that have no doubled key.
    """
    doublings = (shared_amax.view(torch.int32) - own_amax.view(torch.int32)) >> 23
    return doublings.clamp(max=_MOST_FINER_BITS).where((own_amax > 0) & (doublings >= 2), 0)


def _rotated(tokens: Tensor) -> Tensor:
    """Spreads outliers over channels. Done to both queries and keys, it only makes scores ROTATED times larger."""
    for distance in (1, 2, 4, 8):
        first, second = tokens.unflatten(1, (-1, 2, distance)).unbind(2)
        tokens = torch.stack([first + second, first - second], dim=2).flatten(1)
    return tokens


def _round_values(values: Tensor, is_real: Tensor, narrow: torch.dtype) -> tuple[Tensor, Tensor]:
    scaled, scales = _scaled(values.float().where(is_real[:, None], 0), 0, _LARGEST_VALUE)
    return scaled.to(narrow).float(), scales


def _amax(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    amax = values.abs().amax(dim, keepdim=True).clamp(min=_SMALLEST_AMAX)
    return amax.where(amax.isfinite(), math.nan)


def _scaled(values: Tensor, dim: int | tuple[int, ...], largest: float) -> tuple[Tensor, Tensor]:
    amax = _amax(values, dim)
    return values * (torch.full_like(amax, largest) / amax), amax / largest


def _weigh(scores: Tensor, values: Tensor, narrow: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the weighted sums of the values, and the totals of the weights.

    Each tile's probabilities are rounded against that tile's own highest. Against the whole row's, the many small ones
    of a long sequence would all become zero.
    """
    keys = scores.shape[1]
    tiles = torch.nn.functional.pad(scores, (0, -keys % TILE), value=-math.inf).unflatten(1, (-1, TILE))
    tops = tiles.amax(2, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    probabilities, tile_weights = (tiles - tops).exp() * _LARGEST_PROBABILITY, (tops - tops.amax(1, True)).exp()
    weights = (probabilities.to(narrow).float() * tile_weights).flatten(1)[:, :keys]
    # In float64, since a user's setting may let a product in float32 round its operands.
    return (weights.double() @ values.double()).float(), weights.sum(1, keepdim=True)
