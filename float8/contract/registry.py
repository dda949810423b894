"""Each kernel of the registry, with the cases that it has to pass."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from float8.contract.case import ROW, Case
from float8.kernels import casts as cast_kernels
from float8.kernels import dispatch
from float8.kernels.casts import contract as casts
from float8.kernels.experts import steps as routing_kernels
from float8.kernels.experts.contract import steps as routing
from float8.kernels.gemm.contract import groups, products
from float8.kernels.kernel import Arithmetic, Kernel, Layout, MatmulKernel

FORMER_NAMES = {"cuda_gemm": "sm90_gemm", "cuda_mixed_gemm": "sm90_mixed_gemm"}  # released command lines may use them


class Subject(NamedTuple):
    kernel: Kernel
    cases: Sequence[Case]

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def arithmetic(self) -> Arithmetic:
        """A cast declares none, since it must be exact."""
        return getattr(self.kernel, "arithmetic", Arithmetic())

    @property
    def is_cuda(self) -> bool:
        """Whether it is one of the package's own CUDA kernels."""
        return ".cuda." in getattr(self.kernel.run, "__module__", "")


def _matmul_cases(kernel: MatmulKernel, every_tiling: bool) -> list[Case]:
    """The last tiling of each kind is forced, with the kernel's layouts in turns; or else all, with each."""
    last_of_kinds = list({tiling.kind: tiling for tiling in kernel.tilings}.values())
    turns = zip(itertools.cycle(last_of_kinds), itertools.cycle(kernel.layouts))
    forced = list(itertools.islice(turns, max(len(last_of_kinds), len(kernel.layouts))))
    if every_tiling:
        forced = list(itertools.product(kernel.tilings, kernel.layouts))
    if None not in kernel.groupings:
        # Finding groups takes registers, so some tilings fit only with row scales.
        forced = list(dict.fromkeys([*forced, *((tiling, Layout(ROW)) for tiling in last_of_kinds)]))
        edges: list[Any] = [case for each in forced for case in groups.edge_cases(kernel, *each)]
        return [*edges, *(groups.COMMON if kernel.tilings else groups.FOR_ANY_KERNELS)]
    edges = [case for each in forced for case in products.edge_cases(kernel, *each)]
    wide_sums = products.WIDE_SUMS if kernel.arithmetic.obeys_fast_accumulation else []
    mxfp8 = products.MXFP8 if kernel.arithmetic.is_mxfp8 else []
    return [*edges, *wide_sums, *mxfp8, *products.COMMON, *products.LARGE]


def subjects(every_tiling: bool = False, large: bool = False) -> list[Subject]:
    found = [Subject(kernel, _matmul_cases(kernel, every_tiling)) for kernel in dispatch.MATMULS]
    cases, by_job = casts.BY_JOB | routing.BY_JOB, cast_kernels.BY_JOB | routing_kernels.BY_JOB
    found += [Subject(kernel, cases[job]) for job, kernels in by_job.items() for kernel in kernels]
    return [each._replace(cases=[case for case in each.cases if large or not case.zero_rows]) for each in found]
