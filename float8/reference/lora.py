"""Merges low-rank adapters into an fp8 weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8.recipe import Block
from float8.reference.casts import Rounding, block_amax, dequantize_rows, grown_scale, row_chunks, scales_of_rows

# up [N, rank], down [rank, K] and a strength.
Adapter = tuple[Tensor, Tensor, float]


def add_adapters(values: Tensor, adapters: Sequence[Adapter], rows: slice) -> Tensor:
    """Adds each `strength * up[rows] @ down` to float32 `values`, in place.

    The sum goes rank by rank because a matmul's order varies with the device, and the bytes would vary with it.
    """
    for up, down, strength in adapters:
        has_exact_products = up.itemsize <= 2 and down.itemsize <= 2  # so it does not matter whether addcmul_ fuses
        update = torch.zeros_like(values)
        for column, row in zip(up[rows, :, None].float().unbind(1), down.float(), strict=True):
            update.addcmul_(column, row) if has_exact_products else update.add_(column * row)
        values += update.mul_(strength)
    return values


def merge_lora(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[Adapter], rounding: Rounding
) -> tuple[Tensor, Tensor]:
    """Returns the weight plus its adapters, rounded once. The sums are made twice, so that they are never all held."""

    def merged(rows: slice) -> Tensor:
        return add_adapters(dequantize_rows(qdata, scale, block, rows, torch.float32), adapters, rows)

    new_scale = grown_scale(scale, block_amax(qdata, block, merged), qdata.dtype)
    reciprocal, codes = new_scale.reciprocal(), torch.empty(qdata.shape, dtype=torch.uint8, device=qdata.device)
    columns = qdata.shape[1]
    for rows in row_chunks(qdata):
        # Unlike rounding to nearest, stochastic rounding does not mind the ulp that this loses to a division.
        scaled = merged(rows).mul_(scales_of_rows(reciprocal, block, rows, columns))
        codes[rows] = rounding(scaled, qdata.dtype, rows.start * columns).view(torch.uint8)
    return codes.view(qdata.dtype), new_scale
