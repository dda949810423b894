"""Each kernel of the registry, with the cases that it has to pass."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from float8.contract import casts, groups, products
from float8.contract.case import BLOCK, ROW, Case
from float8.kernels import casts as cast_kernels
from float8.kernels import dispatch
from float8.kernels.kernel import Arithmetic, Kernel, MatmulKernel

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
    def launcher(self) -> ModuleType | None:
        """The module that launches it, if it is one of the package's CUDA kernels."""
        module = getattr(self.kernel.run, "__module__", "")
        return sys.modules[module] if module.startswith("float8.kernels.cuda.") else None


def _matmul_cases(kernel: MatmulKernel, every_tiling: bool) -> list[Case]:
    """The last tiling of each kind is forced, with row and block scales in turns; or else all, with both."""
    if kernel.takes_groups:
        return [*groups.CASES]
    last_of_kinds = enumerate({tiling.kind: tiling for tiling in kernel.tilings}.values())
    forced = [(tiling, (BLOCK, ROW)[index % 2]) for index, tiling in last_of_kinds]
    if every_tiling:
        forced = [(tiling, block) for tiling in kernel.tilings for block in (BLOCK, ROW)]
    edges = [case for tiling, block in forced for case in products.edge_cases(kernel, tiling, block)]
    wide_sums = products.WIDE_SUMS if kernel.arithmetic.obeys_fast_accumulation else []
    return [*edges, *wide_sums, *products.COMMON, *products.LARGE]


def subjects(every_tiling: bool = False, large: bool = False) -> list[Subject]:
    found = [Subject(kernel, _matmul_cases(kernel, every_tiling)) for kernel in dispatch.MATMULS]
    found += [Subject(kernel, casts.BY_JOB[job]) for job, kernels in cast_kernels.BY_JOB.items() for kernel in kernels]
    return [each._replace(cases=[case for case in each.cases if large or not case.zero_rows]) for each in found]
