"""The contract's cases and controls for products."""

import itertools
from typing import Any

from float8.contract.case import ROW, Case
from float8.kernels.gemm.contract import groups, products
from float8.kernels.gemm.contract.controls import CONTROLS as CONTROLS
from float8.kernels.gemm.contract.speeds import speed_cases as speed_cases
from float8.kernels.gemm.kernel import MatmulKernel, ScaleLayout
from float8.kernels.registry import Operation


def cases(operation: Operation, kernel: MatmulKernel, every_tiling: bool) -> list[Case]:
    """Returns cases that force the last tiling of each kind with layouts in turns, or every tiling with each layout."""
    last_of_kinds = list({tiling.kind: tiling for tiling in kernel.tilings}.values())
    turns = zip(itertools.cycle(last_of_kinds), itertools.cycle(kernel.layouts))
    forced = list(itertools.islice(turns, max(len(last_of_kinds), len(kernel.layouts))))
    if every_tiling:
        forced = list(itertools.product(kernel.tilings, kernel.layouts))
    if None not in kernel.groupings:
        # Finding groups takes registers, so some tilings fit only with row scales.
        forced = list(dict.fromkeys([*forced, *((tiling, ScaleLayout(ROW)) for tiling in last_of_kinds)]))
        edges: list[Any] = [case for each in forced for case in groups.edge_cases(kernel, *each)]
        return [*edges, *(groups.COMMON if kernel.tilings else groups.FOR_ANY_KERNELS)]
    if kernel.tilings:  # The largest tiling does most of the work, and has the most code of its own.
        forced = list(dict.fromkeys([*forced, *((kernel.tilings[-1], each) for each in kernel.layouts[:2])]))
    edges = [case for each in forced for case in products.edge_cases(kernel, *each)]
    wide_sums = products.WIDE_SUMS if kernel.arithmetic.obeys_fast_accumulation else []
    takes_groups_of_32 = kernel.arithmetic.fp8_run == 32
    mxfp8 = products.MXFP8 if kernel.arithmetic.is_mxfp8 or takes_groups_of_32 else []
    rounded = products.ROUNDED_IN_GROUPS_OF_32 if kernel.arithmetic.rounds_x_first or takes_groups_of_32 else []
    return [*edges, *wide_sums, *mxfp8, *rounded, *products.COMMON, *products.LARGE]
