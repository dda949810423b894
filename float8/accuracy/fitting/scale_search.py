"""The scale of each block that rounds its most important columns best."""

import torch
import torch.nn.functional as F
from torch import Tensor

from float8 import reference
from float8.accuracy.fitting.rounding import snap_
from float8.recipe import Block, count_blocks

# fp8's grid repeats in every octave, so one octave holds all that a scale can do. Going up from the scale that just
# covers the block, nothing is clipped.
CANDIDATES = 16


def search_scales(matrix: Tensor, importance: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """Returns the grid of scales for a matrix [N, K], where `importance` [K] weights each column's squared error."""
    smallest = reference.scale_for(reference.block_amax(matrix, block), dtype)
    factors = 2 ** (torch.arange(CANDIDATES, dtype=torch.float32, device=matrix.device) / CANDIDATES)
    rows, columns = matrix.shape
    width = min(block[1] or columns, columns)
    padding = (0, count_blocks(columns, width) * width - columns)
    importance = F.pad(importance / importance.max(), padding).view(-1, width)

    errors = smallest.new_empty(CANDIDATES, rows, len(importance))
    for chunk in reference.row_chunks(matrix):
        scaled = matrix[chunk].float() / reference.scales_of_rows(smallest, block, chunk, columns)
        scaled = F.pad(scaled, padding).unflatten(1, importance.shape)
        for candidate, factor in enumerate(factors):
            change = snap_(scaled / factor, dtype).mul_(factor).sub_(scaled)
            errors[candidate, chunk] = change.square_().mul_(importance).sum(-1)

    height = min(block[0] or rows, rows)
    errors = F.pad(errors, (0, 0, 0, len(smallest) * height - rows)).unflatten(1, (-1, height)).sum(2)
    return smallest * factors[errors.argmin(0)]
