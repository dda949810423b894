"""The cases and controls for the casts and transposes of the backward pass. Every result must be exact."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from float8.contract import oracle
from float8.contract.case import (
    E5M2,
    FNUZ,
    FP16,
    FP32,
    NON_FINITE,
    REPEAT,
    Case,
    plant_non_finite_values,
    powers_of_two,
)
from float8.contract.controls import LOST_NAN, NEIGHBOUR, WRONG_EXPERT, Bug, patched
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, widened
from float8.kernels.gradients.problems import QuantizeColumns, QuantizeScaledRows, Transpose
from float8.kernels.kernel import Arithmetic, Kernel, Run
from float8.kernels.registry import Operation


def _quantized_rows(name: str, values: Tensor, fp8: torch.dtype) -> list[Expected]:
    scale = oracle.fitting_scale(values.abs().amax(-1, keepdim=True), fp8)
    return [Expected(name, oracle.encoded(values, scale, fp8)), Expected(f"the scale of {name}", scale)]


@dataclass(frozen=True)
class _StackCase(Case):
    rows: int
    columns: int
    stack: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stack, self.rows, self.columns


@dataclass(frozen=True)
class TransposeCase(_StackCase):
    with_scales: bool = True

    def operands(self) -> tuple[Tensor, Tensor]:
        """Returns codes with rows of zeros of either sign, and with one that is zero but for its end, and scales."""
        generator = self.generator()
        codes = torch.randint(256, self.shape, generator=generator, dtype=torch.uint8)
        codes[..., 1, :], codes[..., 2, :], codes[..., -1, :] = 0, 0x80, 0
        codes[..., -1, -1] = 1
        return codes, 1 + torch.rand(self.shape[:-1], generator=generator)

    def call(self, memory: Memory) -> Transpose:
        codes, scale = self.operands()
        qdata = memory.place(codes.view(self.fp8), self.layout, self.zero_rows)
        return Transpose(qdata, memory.place(scale, zero_rows=self.zero_rows) if self.with_scales else None)

    def outputs(self, run: Run, call: Transpose) -> Sequence[Tensor]:
        turned, factors = run(call)
        return [each[..., self.zero_rows :] for each in (turned.view(torch.uint8), factors) if each is not None]

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        codes, scale = self.operands()
        expected = [Expected("codes", codes.double().mT)]
        if self.with_scales:
            is_zero = (codes.view(self.fp8).double() == 0).all(-1)
            expected.append(Expected("factors", scale.double().masked_fill(is_zero, 0)))
        return expected


@dataclass(frozen=True)
class _GradientCase(_StackCase):
    def operands(self, factor_stack: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Returns x, whose rows and columns all differ in size, and factors as various as a weight's scales."""
        generator, binades = self.generator(), 3 if self.dtype == FP16 else 40
        x = torch.randn(self.shape, generator=generator)
        x *= powers_of_two(-3, 3, (*self.stack, self.rows, 1), generator)
        x *= powers_of_two(-3, 3, (*self.stack, 1, self.columns), generator)
        x[..., 2:3, :] *= 2.0**-binades
        x[..., 2:3] *= 2.0**-binades
        x[..., 5:6, :], x[..., 5:6] = 0, 0
        if self.gate == NON_FINITE:
            plant_non_finite_values(x.view(-1, self.columns))
        shape = *factor_stack, self.columns
        factors = powers_of_two(-34, -30, shape, generator) * (1 + torch.rand(shape, generator=generator))
        return x.to(self.dtype), factors


@dataclass(frozen=True)
class ScaledRowsCase(_GradientCase):
    offsets: tuple[int, ...] = ()

    def call(self, memory: Memory) -> QuantizeScaledRows:
        x, factors = self.operands((len(self.offsets),) if self.offsets else ())
        offsets = memory.place(torch.tensor(self.offsets, dtype=torch.int32)) if self.offsets else None
        x = memory.place(x, zero_rows=self.zero_rows)
        return QuantizeScaledRows(x, self.fp8, memory.place(factors, self.layout), offsets)

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        x, factors = self.operands((len(self.offsets),) if self.offsets else ())
        if self.offsets:
            factors = factors[[sum(end <= row for end in self.offsets[:-1]) for row in range(self.rows)]]
        return _quantized_rows("rows", widened(x.double() * factors.double()), self.fp8)


@dataclass(frozen=True)
class ColumnsCase(_GradientCase):
    with_rows: bool = True

    def call(self, memory: Memory) -> QuantizeColumns:
        x, factors = self.operands(self.stack)
        x = memory.place(x, zero_rows=self.zero_rows)
        return QuantizeColumns(x, self.fp8, memory.place(factors, self.layout) if self.with_rows else None)

    def outputs(self, run: Run, call: QuantizeColumns) -> Sequence[Tensor]:
        columns, column_scale, *rows = run(call)
        return [
            columns[..., self.zero_rows :],
            column_scale,
            *(each[self.zero_rows :] for each in rows if each is not None),
        ]

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        x, factors = self.operands(self.stack)
        padding = math.ceil(self.rows / 128) * 128 - self.rows
        expected = _quantized_rows("columns", F.pad(x.double().mT, (0, padding)), self.fp8)
        if self.with_rows:
            expected += _quantized_rows("rows", widened(x.double() * factors.double().unsqueeze(-2)), self.fp8)
        return expected


_CASES = {
    "transpose": [
        TransposeCase(144, 272),
        TransposeCase(16, 16, fp8=FNUZ),
        TransposeCase(256, 512, layout="padded"),
        TransposeCase(144, 32, with_scales=False),
        TransposeCase(48, 528, (3,), fp8=E5M2),
        TransposeCase(31, 33, layout="odd"),
        TransposeCase(400, 528, gate=REPEAT),
        TransposeCase(16, 4096, zero_rows=2**19),
    ],
    "quantize_scaled_rows": [
        ScaledRowsCase(33, 4096),
        ScaledRowsCase(37, 200, offsets=(0, 5, 5, 6, 30, 35)),
        ScaledRowsCase(7, 14336),
        ScaledRowsCase(5, 40_008),  # more than a block's registers hold
        ScaledRowsCase(1, 1, dtype=FP32),
        ScaledRowsCase(67, 53, dtype=FP16, fp8=FNUZ, offsets=(67,)),
        ScaledRowsCase(9, 1024, dtype=FP32, layout="odd"),
        ScaledRowsCase(19, 1000, gate=NON_FINITE),
        ScaledRowsCase(7, 53, gate=NON_FINITE, dtype=FP16, fp8=FNUZ),
        ScaledRowsCase(33, 4096, gate=REPEAT),
        ScaledRowsCase(8, 4096, zero_rows=2**19),
    ],
    "quantize_columns": [
        ColumnsCase(131, 264),
        ColumnsCase(256, 512, with_rows=False),
        ColumnsCase(129, 136, (3,)),
        ColumnsCase(1, 1, dtype=FP32),
        ColumnsCase(127, 53, (2,), dtype=FP16, fp8=FNUZ),
        ColumnsCase(9, 257, with_rows=False, dtype=FP16),
        ColumnsCase(17, 128, dtype=FP32, layout="odd"),
        ColumnsCase(131, 264, gate=NON_FINITE),
        ColumnsCase(7, 53, gate=NON_FINITE, dtype=FP16, fp8=FNUZ),
        ColumnsCase(515, 520, gate=REPEAT),
        ColumnsCase(8, 4096, zero_rows=2**19),
    ],
}

_ROWS, _COLUMNS = "cuda_quantize_scaled_rows", "cuda_quantize_columns"
_NO_FACTORS = Bug("a weight's scales left out")
_WRONG_MATRIX = WRONG_EXPERT.where(lambda case: case.stack)
CONTROLS = [
    patched("cuda_transpose", Bug("two bytes that swap places"), "transpose.cu", "0x7632>(high", "0x6732>(high"),
    patched("cuda_transpose", Bug("a factor for a row of zeros"), "transpose.cu", "return false", "return true"),
    patched(_ROWS, LOST_NAN, "ptx.cuh", "max.NaN.f32", "max.f32"),
    patched(_ROWS, _NO_FACTORS, "gradient_casts.cuh", "values[i] *= factors[i]", ""),
    patched(_ROWS, WRONG_EXPERT.where(lambda case: case.offsets), "quantize_scaled_rows.cu", "] <= row", "] < row"),
    patched(
        _ROWS,
        Bug("a scale from one piece of a long row").where(lambda case: case.columns > 2**15),
        "quantize_scaled_rows.cu",
        "    load(piece);\n#pragma",
        "amax = 0.f;\n{old}",
    ),
    patched(_COLUMNS, LOST_NAN, "ptx.cuh", "max.NaN.f32", "max.f32"),
    patched(_COLUMNS, _NO_FACTORS, "gradient_casts.cuh", "values[i] *= factors[i]", ""),
    patched(_COLUMNS, NEIGHBOUR, "quantize_columns.cu", "[column_in_tile + j]", "[j]"),
    patched(_COLUMNS, Bug("a scale from one tile alone"), "find_amax.cu", "atomicMax(", "atomicExch("),
    patched(
        _COLUMNS,
        Bug("padding left unwritten"),
        "quantize_columns.cu",
        "column + j < a.columns",
        "{old} && row < a.rows",
    ),
    patched(_COLUMNS, _WRONG_MATRIX, "quantize_columns.cu", "a.factors + tile.matrix * a.columns", "a.factors"),
]


def cases(operation: Operation, kernel: Kernel, every_tiling: bool) -> Any:
    return _CASES[operation.name]
