"""The cases and controls for making a product's operands ready for torch's MXFP8. Every result must be exact."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from float8.contract import oracle
from float8.contract.case import E4M3, FP16, NON_FINITE, REPEAT, Case, plant_non_finite_values, powers_of_two
from float8.contract.controls import LOST_NAN, Bug, patched
from float8.contract.memory import Memory
from float8.contract.oracle import Expected
from float8.kernels.gemm.mxfp8 import MX, Conversion
from float8.kernels.kernel import Arithmetic, Kernel, Run
from float8.kernels.registry import Operation


@dataclass(frozen=True)
class ConversionCase(Case):
    m: int
    n: int
    groups: int

    def operands(self) -> tuple[Tensor, Tensor]:
        generator, binades = self.generator(), 10 if self.dtype == FP16 else 120
        x = torch.randn(self.m, self.groups, MX[1], generator=generator)
        x = (x * powers_of_two(-binades, binades, (self.m, self.groups, 1), generator)).flatten(1)
        x[-1, -MX[1] :], x[0, : MX[1]] = 0, 448  # The second needs no rounding up.
        scale = powers_of_two(-126, 127, (self.n, self.groups), generator)
        scale[0, 0] = 2.0**-127
        others = torch.tensor([1.5, 1 + 2.0**-23, 0, -1, 2.0**-128, math.inf, math.nan])
        for row, value in zip(range(1, self.n, 19), others, strict=False):
            scale[row, -row % self.groups] = value
        if self.gate == NON_FINITE:
            plant_non_finite_values(x)
        return x.to(self.dtype), scale

    def call(self, memory: Memory) -> Conversion:
        x, scale = self.operands()
        return Conversion(memory.place(x), memory.place(scale, self.layout))

    def outputs(self, run: Run, call: Conversion) -> list[Tensor]:
        codes, x_scale, *words, marks = run(call)
        return [codes, x_scale, *(each.view(torch.uint8).flatten() for each in words), marks]

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        x, scale = (each.double() for each in self.operands())
        x_scale = oracle.fitting_scale(oracle.block_amax(x, MX), E4M3)
        mantissa, exponent = torch.frexp(x_scale)
        x_scale = (2.0 ** (exponent - (mantissa == 0.5).int()).double()).where(x_scale.isfinite(), math.inf)
        codes = oracle.rounded(x / oracle.spread(x_scale, MX, x.shape), E4M3)
        is_in_e8m0 = (torch.frexp(scale).mantissa == 0.5) & (scale >= 2.0**-127)
        return [
            Expected("codes", codes),
            Expected("x_scale", x_scale),
            Expected("x_exponents", _laid_out(x_scale)),
            Expected("exponents", _laid_out(scale)),
            Expected("marks", (~is_in_e8m0).any(1).double()),
        ]


def _laid_out(scale: Tensor) -> Tensor:
    """Returns the exponent fields of float32 scales, each at the place that cuBLAS's manual gives it."""
    fields = (torch.frexp(scale).exponent + 126).clamp(min=0).double() * (scale != 0)
    row, group = torch.meshgrid(torch.arange(len(scale)), torch.arange(scale.shape[1]), indexing="ij")
    tile_rows, tile_columns = math.ceil(len(scale) / 128), math.ceil(scale.shape[1] / 4)
    tiles = torch.zeros(tile_rows, tile_columns, 32, 4, 4, dtype=torch.float64)
    tiles[row // 128, group // 4, row % 32, row % 128 // 32, group % 4] = fields.where(scale.isfinite(), 255)
    return tiles.flatten()


def cases(operation: Operation, kernel: Kernel, every_tiling: bool) -> list[ConversionCase]:
    return [
        ConversionCase(131, 144, 13),
        ConversionCase(1, 1, 1),
        ConversionCase(128, 256, 4, dtype=FP16),
        ConversionCase(3, 127, 135, layout="transposed"),
        ConversionCase(257, 16, 3, layout="odd"),
        *(ConversionCase(33, 130, 6, gate=gate) for gate in (NON_FINITE, REPEAT)),
    ]


_NAME, _FILE = "cuda_mxfp8_operands", "mxfp8_operands.cu"
CONTROLS = [
    patched(
        _NAME, Bug("exponents in another order"), _FILE, "row / 32 % 4 * 4 + group % 4", "group % 4 * 4 + row / 32 % 4"
    ),
    patched(_NAME, Bug("a scale that is rounded down"), _FILE, "(fitting + MANTISSA_BITS)", "fitting"),
    patched(_NAME, Bug("an unmarked row"), _FILE, "is_marked = __any_sync(ALL_LANES, is_marked);", ""),
    patched(
        _NAME,
        LOST_NAN,
        _FILE,
        "max_keeping_nan(amax, __shfl_xor_sync(ALL_LANES, amax, 2))",
        "fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, 2))",
    ),
]
