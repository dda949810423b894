"""The cases for products."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from float8.contract import oracle
from float8.contract.case import (
    BLOCK,
    E5M2,
    FNUZ,
    FP16,
    FP32,
    NON_FINITE,
    REPEAT,
    ROW,
    SUMS,
    TENSOR,
    Case,
    normal_codes,
    plant_non_finite_codes,
    plant_non_finite_values,
    powers_of_two,
)
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, Operand
from float8.kernels.gemm.kernel import MatmulKernel, ScaleLayout
from float8.kernels.gemm.problem import MatmulOptions, Multiply, Operands
from float8.kernels.kernel import Arithmetic, Tiling
from float8.recipe import FORMATS, Block, Quantized, activation_dtype, grid_shape

SUMS_K = 4096


class Inputs(NamedTuple):
    x: Tensor
    qdata: Tensor
    scale: Tensor
    bias: Tensor | None
    input_scale: Tensor | None


@dataclass(frozen=True)
class ProductCase(Case):
    m: int
    n: int
    k: int
    block: Block = ROW
    activations: str = "none"
    has_integers: bool = False  # up to 7, times scales: fp8 tensor cores sum 128 of their products exactly
    is_mxfp8: bool = False  # the weight's scales, and those that fit x, are powers of two
    has_two_other_scales: bool = False  # which are no such powers, in the second and in the last row of the grid
    has_bias: bool = True
    fast_accumulation: bool = False
    cap: float | None = None

    @property
    def options(self) -> MatmulOptions:
        return MatmulOptions(self.activations, self.fast_accumulation, self.cap)

    def call(self, memory: Memory) -> Operands:
        x, qdata, scale, bias, input_scale = operands(self)
        is_plain, skipped = self.layout == "plain", self.zero_rows
        scale = memory.place(scale, "plain" if is_plain else "transposed", skipped if self.block == ROW else 0)
        weight = Quantized(memory.place(qdata, self.layout, skipped), scale, self.block)
        bias = None if bias is None else memory.place(bias, "plain" if is_plain else "odd", skipped)
        input_scale = None if input_scale is None else memory.place(input_scale)
        return Operands(memory.place(x), (weight,), (bias,), input_scale, options=self.options)

    def outputs(self, run: Multiply, call: Operands) -> list[Tensor]:
        return [run(call)[0].view(self.m, -1)[:, self.zero_rows :]]

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        if self.fast_accumulation and arithmetic.obeys_fast_accumulation:
            arithmetic = arithmetic._replace(fp8_run=self.k)
        if arithmetic.rounds_blocks and 0 < self.block[1] < self.k:
            arithmetic = arithmetic._replace(rounds_operands=True)
        return [oracle.product(*self.quantized_operands(), operands(self).bias, self.dtype, arithmetic)]

    def quantized_operands(self) -> tuple[Operand, Operand]:
        x, qdata, scale, _, input_scale = operands(self)
        scales = oracle.spread(scale.double(), self.block, qdata.shape)
        weight = Operand(oracle.widened(qdata), scales, torch.finfo(self.fp8).smallest_normal)
        x, fp8, groups = x.double(), activation_dtype(self.fp8), (1, self.block[1])
        if self.activations == "none":
            return Operand(x, torch.ones_like(x)), weight
        if input_scale is None:
            grid = oracle.fitting_scale(oracle.block_amax(x, groups), fp8, (0.0, self.cap or math.inf))
            scales = oracle.spread(grid, groups, x.shape)
        else:
            scales = input_scale.double().expand_as(x)
        return Operand(oracle.encoded(x, scales, fp8), scales, torch.finfo(fp8).smallest_normal), weight


@functools.lru_cache(maxsize=256)
def operands(case: ProductCase) -> Inputs:
    return _hard_sums(case) if case.gate == SUMS else _unequal_scales(case)


def _small_integers(low: int, case: ProductCase, generator: torch.Generator) -> Tensor:
    """Activations that e4m3 holds exactly, since each group's largest is 7 and 448 is 7 x 64."""
    x = torch.randint(low, 8, (case.m, case.k), generator=generator).float()
    x[:, :: case.block[1] or case.k] = 7
    return x


def _unequal_scales(case: ProductCase) -> Inputs:
    """Returns scales whose rows differ hugely. Blocks along K differ mildly, so that none of them drowns another."""
    generator, shape, is_static = case.generator(), (case.n, case.k), case.activations == "static"
    if case.has_integers:
        x = _small_integers(-7, case, generator) * (4 if case.is_mxfp8 else 5) / 32
        qdata, largest = torch.randint(-7, 8, shape, generator=generator).float().to(case.fp8), 7.0
    else:
        x = torch.randn(case.m, case.k, generator=generator)
        qdata, largest = normal_codes(shape, case.fp8, generator), FORMATS[case.fp8].largest
    binades, grid, groups = 5 if case.dtype == FP16 else 24, grid_shape(shape, case.block), (1, case.block[1])
    scale = powers_of_two(-5 - binades, -5, (grid[0], 1), generator) * powers_of_two(-1, 1, grid, generator)
    scale *= 1 / 8 if case.is_mxfp8 else (1 + torch.rand(grid, generator=generator)) / largest
    if case.has_two_other_scales:
        scale[min(1, grid[0] - 1), 0] *= 1.25
        scale[-1, -1] *= 1.75
    if not is_static:
        x *= oracle.spread(powers_of_two(-1, 1, (case.m, grid[1]), generator), groups, x.shape)
        x[1:] *= powers_of_two(0, binades, (case.m - 1, 1), generator)
    # The bias nearly cancels the first row, which exposes a rounding before it.
    first_row = (oracle.widened(qdata) * oracle.spread(scale, case.block, qdata.shape)) @ x[0].double()
    bias = (-0.97 * first_row).to(case.dtype) if case.has_bias else None
    if case.gate == NON_FINITE:
        plant_non_finite_values(x)
        plant_non_finite_codes(qdata)
    return Inputs(x.to(case.dtype), qdata, scale, bias, torch.full((1, 1), 5 / 1024) if is_static else None)


def _hard_sums(case: ProductCase) -> Inputs:
    """Makes sums whose first 128 terms are huge and cancel the last 128, leaving the tiny ones between.

    Float32 is exact in any order. A shorter accumulator loses every tiny term that meets a huge sum.
    """
    generator = case.generator()
    x, weight = _small_integers(1, case, generator), torch.zeros(case.n, case.k)
    x[:, -128:] = x[:, :128]
    weight[:, :128], weight[:, -128:] = 64, -64
    weight[:, 512:-512] = torch.randint(2, (case.n, case.k - 1024), generator=generator) / 64
    scale = torch.full(grid_shape(weight.shape, case.block), 0.25)
    input_scale = torch.full((1, 1), 1 / 64) if case.activations == "static" else None
    return Inputs(x.to(case.dtype), weight.to(case.fp8), scale, None, input_scale)


def _at_other_gates(case: ProductCase, repeated: ProductCase | None = None) -> list[ProductCase]:
    return [
        replace(case, gate=NON_FINITE),
        replace(repeated or case, gate=REPEAT, has_integers=case.is_mxfp8),  # exact sums hide a varying order
        replace(case, gate=SUMS, k=SUMS_K, has_bias=False),
    ]


_KINDS = [
    ProductCase(7, 144, 384),
    ProductCase(7, 144, 384, BLOCK, dtype=FP16),
    ProductCase(7, 144, 384, ROW, "dynamic", True),
    ProductCase(7, 144, 512, BLOCK, "dynamic", True),
    ProductCase(7, 144, 384, TENSOR, "static", True),
]

# Every kernel runs those of these that it accepts.
COMMON = [
    ProductCase(7, 131, 331, BLOCK),
    ProductCase(1, 1, 1),
    ProductCase(3, 13, 53, dtype=FP16, layout="odd"),
    ProductCase(16, 64, 256, TENSOR, has_bias=False, fp8=E5M2, layout="padded"),
    ProductCase(5, 33, 193, (5, 64), dtype=FP16, fp8=FNUZ),
    ProductCase(31, 97, 211, (3, 20), dtype=FP32, fp8=FNUZ),
    ProductCase(32, 31, 33, dtype=FP32),
    ProductCase(67, 45, 130, BLOCK, layout="transposed"),
    ProductCase(8, 1103, 2064, has_integers=True),
    ProductCase(19, 72, 272, TENSOR, has_bias=False, dtype=FP16, fp8=E5M2, layout="padded"),
    ProductCase(19, 392, 912, (256, 384), dtype=FP16, layout="padded"),
    ProductCase(1, 16, 16, ROW, "dynamic", True),
    ProductCase(131, 272, 400, ROW, "dynamic", True),
    ProductCase(33, 48, 400, ROW, "dynamic"),
    ProductCase(17, 48, 384, ROW, "dynamic", cap=2.0, dtype=FP32),
    ProductCase(33, 48, 400, ROW, "dynamic", True, fast_accumulation=True),
    ProductCase(131, 400, 1024, BLOCK, "dynamic", True),
    ProductCase(8, 144, 512, BLOCK, "dynamic", dtype=FP32),
    ProductCase(8, 144, 640, BLOCK, "dynamic"),
    ProductCase(67, 272, 512, BLOCK, "dynamic", True, has_bias=False, dtype=FP16, fp8=E5M2),
    ProductCase(5, 29, 101, (3, 32), "dynamic", dtype=FP16, fp8=FNUZ, layout="odd"),
    ProductCase(131, 272, 400, TENSOR, "static", True),
    ProductCase(33, 48, 400, TENSOR, "static"),
    ProductCase(33, 48, 400, TENSOR, "static", True, fast_accumulation=True),
    ProductCase(19, 136, 400, BLOCK, "static", True, layout="padded"),
    ProductCase(9, 72, 208, (1, 32), dtype=FP16, fp8=E5M2, layout="padded"),
    ProductCase(9, 200, 208, (3, 96)),
    ProductCase(300, 264, 1152, (1, 32)),
    ProductCase(9, 200, 208, (48, 80), dtype=FP16, layout="padded_transposed"),
    ProductCase(9, 200, 200, TENSOR, fp8=E5M2, layout="padded_transposed"),
    ProductCase(9, 200, 200, (128, 1), has_bias=False, dtype=FP16, layout="padded_transposed"),
    ProductCase(19, 200, 656, (3, 256), "dynamic", True, dtype=FP16, fp8=E5M2, layout="padded"),
    ProductCase(32, 128, 256, (1, 32), "dynamic", True),
    _KINDS[0],
    *(case for kind in _KINDS for case in _at_other_gates(kind)),
    ProductCase(16, 64, 256, TENSOR, gate=NON_FINITE, fp8=E5M2),
    ProductCase(19, 72, 272, TENSOR, gate=NON_FINITE, dtype=FP16, fp8=E5M2),
    ProductCase(5, 33, 193, (5, 64), gate=NON_FINITE, dtype=FP16, fp8=FNUZ),
    ProductCase(67, 272, 512, BLOCK, "dynamic", True, gate=NON_FINITE, dtype=FP16, fp8=E5M2),
]

# Large enough for cuBLAS to choose the kernels that it would for a real model.
WIDE_SUMS = [
    ProductCase(512, 512, SUMS_K, ROW, "dynamic", has_bias=False, fast_accumulation=fast, gate=SUMS)
    for fast in (False, True)
]

_MXFP8 = ProductCase(131, 144, 416, (1, 32), "auto", True, is_mxfp8=True)
_NEARLY_MXFP8 = replace(_MXFP8, n=400, has_two_other_scales=True)
MXFP8 = [
    _MXFP8,
    replace(_MXFP8, dtype=FP16, has_bias=False),
    _NEARLY_MXFP8,
    *_at_other_gates(_MXFP8),
    *(replace(_NEARLY_MXFP8, gate=gate) for gate in (NON_FINITE, REPEAT)),
]

_GROUPS_OF_32 = ProductCase(7, 144, 400, (1, 32), "dynamic")
ROUNDED_IN_GROUPS_OF_32 = [
    _GROUPS_OF_32,
    *_at_other_gates(_GROUPS_OF_32),
    replace(_GROUPS_OF_32, m=67, cap=2.0, dtype=FP16, fp8=E5M2, layout="padded"),
    replace(_GROUPS_OF_32, m=40, activations="static", has_integers=True),
    replace(_GROUPS_OF_32, m=40, fp8=E5M2, has_integers=True, is_mxfp8=True),
]

LARGE = [
    ProductCase(m, 64, 4096, block, activations, True, zero_rows=2**19)
    for m, block, activations in ((2, ROW, "none"), (17, ROW, "none"), (2, ROW, "dynamic"), (2, TENSOR, "static"))
]


def placement(layout: ScaleLayout) -> str:
    return "padded_transposed" if layout.is_transposed else "plain"


def edge_cases(kernel: MatmulKernel, tiling: Tiling, layout: ScaleLayout) -> list[ProductCase]:
    """Sizes around a tile's. With few multiprocessors, a persistent block takes several tiles."""
    (m, n, k), unit = tiling.shape, kernel.n_multiple
    sizes = [
        (m + 1, 128 + n + unit, 33 * k + 16),  # just over, and round the deepest pipeline and a second round of scales
        (m, n, 4 * k),
        (m - 1, 2 * n - unit, 4 * k - 16),
        (2 * m + 1, 2 * n + unit, 17 * k + 16),
        (min(m, 17), 8, 144),  # fewer steps than splits
        (2308, n + 8, 144),  # more than one band of tiles
    ]
    activations = "dynamic" if kernel.multiplies_fp8 else "none"
    forced = functools.partial(ProductCase, tiling=tiling, multiprocessors=2, layout=placement(layout))
    cases = [
        forced(*size, layout.block, activations, kernel.multiplies_fp8 or index == 0)
        for index, size in enumerate(sizes)
    ]
    cases[3] = replace(cases[3], has_bias=False)
    if kernel.multiplies_fp8 and layout.block[1] > 32:  # One stored scale for x takes another way to the sums.
        cases.append(replace(cases[0], activations="static"))
    if kernel.multiplies_fp8 and layout.block[1] == 32:  # The tensor cores may apply powers of two themselves.
        cases += [replace(case, is_mxfp8=True, has_two_other_scales=True) for case in cases[:3]]
    return [*cases, *_at_other_gates(cases[2], cases[0])]
