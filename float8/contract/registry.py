"""Each entry of the kernel tables, with its cases and the roundings that it declares."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from float8.contract import casts, products
from float8.contract.case import BLOCK, ROW, Case
from float8.contract.oracle import Arithmetic
from float8.kernels import casts as cast_tables
from float8.kernels import table
from float8.kernels.cpu.compiler import INSTRUCTION_SETS
from float8.kernels.cuda import (
    decode,
    decode_tiling,
    dequantize,
    gemm,
    gemm_tiling,
    merge_lora,
    mixed_gemm,
    mixed_gemm_tiling,
    quantize,
    stochastic_round,
)
from float8.kernels.entry import Entry

_SCALED_MM = Arithmetic(fp8_run=128, obeys_fast_accumulation=True, may_round_before_bias=True)
_DENSE_MATMUL = Arithmetic(rounds_operands=True, may_round_before_bias=True)
ARITHMETIC = {
    "cuda_mixed_gemm": Arithmetic(rounds_blocks=True),
    "cuda_gemm": Arithmetic(fp8_run=128),
    "scaled_mm_tensor": _SCALED_MM,
    "scaled_mm_row": _SCALED_MM,
    "scaled_mm_block": _SCALED_MM._replace(obeys_fast_accumulation=False),
    "cuda_decode": Arithmetic(),
    **{f"cpu_{each.name}_{job}": Arithmetic() for each in INSTRUCTION_SETS for job in ("decode", "matmul")},
    "cpu_avx512_bf16_matmul": _DENSE_MATMUL,
    "dequantize_matmul": _DENSE_MATMUL,
    "reference": Arithmetic(),
}
LAUNCHERS = {
    module.ENTRY.name: module
    for module in (mixed_gemm, gemm, decode, quantize, dequantize, stochastic_round, merge_lora)
}


class Kernel(NamedTuple):
    entry: Entry
    cases: Sequence[Case]
    arithmetic: Arithmetic = Arithmetic()

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def launcher(self) -> ModuleType | None:
        """The module that launches it, if it is one of the package's CUDA kernels."""
        return LAUNCHERS.get(self.name)


def _forced(cases: Callable[..., list], tilings: Sequence[Any], kind: Callable, every_tiling: bool) -> list[Case]:
    """Cases for the last tiling of each kind, which take turns at row and block scales; or for all, with both."""
    if every_tiling:
        return [case for tiling in tilings for block in (BLOCK, ROW) for case in cases(tiling, block)]
    chosen = {kind(tiling): tiling for tiling in tilings}.values()
    return [case for index, tiling in enumerate(chosen) for case in cases(tiling, (BLOCK, ROW)[index % 2])]


def kernels(every_tiling: bool = False, large: bool = False) -> list[Kernel]:
    """All entries of all tables. A cast declares nothing, since it must be exact."""
    if undeclared := [entry.name for entry in table.PRODUCTS if entry.name not in ARITHMETIC]:
        raise ValueError(f"contract/registry.py does not declare the arithmetic of {', '.join(undeclared)}")
    roomiest_last = sorted(decode_tiling.TILINGS, key=lambda t: (t.x_tiles, -t.tiles))  # those take block scales too
    own_cases: dict[str, Sequence[Case]] = {
        "cuda_decode": _forced(
            products.decode_cases, roomiest_last, lambda t: (t.x_tiles, t.row_warps > 1), every_tiling
        ),
        "cuda_gemm": _forced(
            products.gemm_cases, gemm_tiling.TILINGS, lambda t: (t.rows, min(t.splits, 3), t.shares), every_tiling
        ),
        "cuda_mixed_gemm": _forced(
            products.mixed_gemm_cases, mixed_gemm_tiling.TILINGS, lambda t: (t.consumers, t.splits > 1), every_tiling
        ),
        "scaled_mm_row": products.WIDE_SUMS,
    }
    found = [
        Kernel(entry, [*own_cases.get(entry.name, ()), *products.COMMON, *products.LARGE], ARITHMETIC[entry.name])
        for entry in table.PRODUCTS
    ]
    for name in "QUANTIZE", "DEQUANTIZE", "STOCHASTIC_ROUND", "MERGE_LORA":
        found += [Kernel(entry, getattr(casts, name)) for entry in getattr(cast_tables, name)]
    return [kernel._replace(cases=[case for case in kernel.cases if large or not case.zero_rows]) for kernel in found]
