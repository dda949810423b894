"""GPTQ (Frantar et al., 2022): columns are rounded one by one, and each makes up for the errors of those before it.

With inputs X and H = XᵀX, a row with the error e changes its outputs by e H eᵀ. If H = L D Lᵀ, that is the sum over j
of D[j] (e[j] + Σ e[i] L[i, j])², for i > j. So the columns are rounded from the last to the first, each towards the
value that makes its term zero. This form (LDLQ, of Chee et al., 2023) needs no inverse of H.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from float8 import reference
from float8.accuracy.fitting.rounding import snap_
from float8.accuracy.fitting.scale_search import search_scales
from float8.recipe import Recipe, block_of

# Each entry of H's diagonal grows by this share of their median, and by at least this share of itself.
# The mean would follow the few huge channels that transformers have.
DAMPING = 0.05
# Columns outside a panel pass their errors on in one matrix product.
PANEL = 128


class Factors(NamedTuple):
    order: Tensor  # of the columns, from the smallest inputs to the largest
    lower: Tensor  # L, in that order
    importance: Tensor  # D, in the columns' own order


def factorize(hessian: Tensor, samples: int) -> Factors:
    """Factorizes and overwrites a Hessian that is finite and not all zeros, summed over `samples` inputs."""
    hessian /= hessian.diagonal().max()
    power = hessian.diagonal().clone()
    hessian.diagonal().add_(DAMPING * power[power > 0].median().clamp(min=1e-12))
    extra = max(DAMPING, _shrinkage(hessian, samples))
    order = power.argsort(stable=True)
    torch.index_select(hessian[order], 1, order, out=hessian)
    while True:
        hessian.diagonal().mul_(1 + extra)
        lower, failure = torch.linalg.cholesky_ex(hessian)
        if not failure:  # rounding can leave H indefinite, until its diagonal is large enough
            break
        extra *= 10
    pivots = lower.diagonal().clone()
    return Factors(order, lower.div_(pivots), pivots.square()[order.argsort()])


def _shrinkage(hessian: Tensor, samples: int) -> float:
    """Returns the share by which to raise the diagonal, so that only correlations beyond sampling noise count.

    This is Ledoit and Wolf's estimate. Without it, few or uncorrelated inputs give worse results than nearest.
    """
    inverse_power, size = hessian.diagonal().reciprocal(), len(hessian)
    squared_correlations = (inverse_power @ hessian.square().mul_(inverse_power)).sum().item() - size
    noise = size * (size - 1) / samples
    return noise / max(squared_correlations - noise, 0.01 * noise, 1e-6)


def fit_matrices(matrices: Sequence[Tensor], factors: Factors, recipe: Recipe) -> list[tuple[Tensor, Tensor]]:
    """Fits fp8 data and scales to matrices [N, K] with one input. They go through the loop over columns together."""
    block, sizes = block_of(recipe), [len(matrix) for matrix in matrices]
    grids = [search_scales(matrix, factors.importance, block, recipe.dtype) for matrix in matrices]
    scales = torch.cat(
        [
            grid[reference.block_indices(slice(0, size), block[0], grid.device)]
            for grid, size in zip(grids, sizes, strict=True)
        ]
    )
    groups = reference.block_indices(slice(0, len(factors.order)), block[1], scales.device)[factors.order]
    columns = torch.cat([matrix.T[factors.order] for matrix in matrices], dim=1).float().contiguous()
    codes = _round_columns(columns, scales.T.contiguous(), groups, factors.lower, recipe.dtype)
    parts = codes[factors.order.argsort()].split(sizes, dim=1)
    return [(part.T.contiguous().view(recipe.dtype), grid) for part, grid in zip(parts, grids, strict=True)]


def _round_columns(columns: Tensor, scales: Tensor, groups: Tensor, lower: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the bytes of `columns` [K, N], where column j has the scales `scales[groups[j]]`.

    Each column is overwritten with its rounding error. A large model takes a million turns of the inner loop, so that
    loop reads nothing back and launches only eight kernels.
    """
    codes = torch.empty_like(columns, dtype=torch.uint8)
    for start in reversed(range(0, len(columns), PANEL)):
        stop = start + PANEL
        panel, panel_scales = columns[start:stop], scales[groups[start:stop]]
        targets = torch.addmm(panel, lower[stop:, start:stop].T, columns[stop:])
        shares = lower[start:stop, start:stop].T.contiguous()
        for j in reversed(range(len(panel))):
            target, scale = targets[j], panel_scales[j]
            if j + 1 < len(panel):
                target.addmv_(panel[j + 1 :].T, shares[j, j + 1 :])
            panel[j].addcmul_(snap_(target.div_(scale), dtype), scale, value=-1)
        codes[start:stop] = reference.round_nearest(targets, dtype).view(torch.uint8)
    return codes
