"""The cases and controls for quantizing, dequantizing, stochastic rounding and merging. Every result must be exact."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
    TENSOR,
    Case,
    normal_codes,
    plant_non_finite_codes,
    plant_non_finite_values,
    powers_of_two,
)
from float8.contract.controls import LOST_NAN, Bug, patched
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, widened
from float8.kernels.casts.problems import Dequantize, MergeLora, Quantize, StochasticRound
from float8.kernels.kernel import Arithmetic, Kernel, Run
from float8.kernels.registry import Operation
from float8.recipe import FORMATS, Block, grid_shape
from float8.reference import Adapter

_SEED = torch.tensor(-0x1234_5678_9ABC_DEF1)


@dataclass(frozen=True)
class _MatrixCase(Case):
    rows: int
    columns: int

    def dense(self, binades: int) -> Tensor:
        generator = self.generator()
        x = torch.randn(self.rows, self.columns, generator=generator)
        x *= powers_of_two(-binades, binades, (self.rows, 1), generator)
        x[5:6] = 0
        if self.gate == NON_FINITE:
            plant_non_finite_values(x)
        return x.to(self.dtype)


@dataclass(frozen=True)
class QuantizeCase(_MatrixCase):
    block: Block = ROW
    bounds: tuple[float, float] = (0.0, math.inf)
    stored_scale: float | None = None
    has_every_value: bool = False  # of a 16-bit dtype, and so every tie

    def operands(self) -> tuple[Tensor, Tensor | None]:
        scale = None if self.stored_scale is None else torch.full((1, 1), self.stored_scale)
        if self.has_every_value:
            return torch.arange(-(2**15), 2**15).short().view(self.dtype).view(self.rows, self.columns), scale
        has_free_rows = self.block[0] == 1 and self.dtype != FP16 and self.bounds[1] == math.inf
        return self.dense(120 if has_free_rows else 4), scale

    def call(self, memory: Memory) -> Quantize:
        x, scale = self.operands()
        x, scale = memory.place(x, self.layout, self.zero_rows), None if scale is None else memory.place(scale)
        return Quantize(x, self.block, self.fp8, *self.bounds, scale)

    def outputs(self, run: Run, call: Quantize) -> Sequence[Tensor]:
        return super().outputs(run, call)[: 2 if call.scale is None else 1]

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        x, stored = self.operands()
        x = x.double()
        if stored is not None:
            return [Expected("qdata", oracle.encoded(x, stored.double(), self.fp8))]
        scale = oracle.fitting_scale(oracle.block_amax(x, self.block), self.fp8, self.bounds)
        qdata = oracle.encoded(x, oracle.spread(scale, self.block, x.shape), self.fp8)
        return [Expected("qdata", qdata), Expected("scale", scale)]


@dataclass(frozen=True)
class RoundTripCase(QuantizeCase):
    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        qdata, *fitted = (each.values for each in super().expected(arithmetic))
        scale = fitted[0] if fitted else self.operands()[1].double()  # type: ignore[union-attr]
        dense = qdata * oracle.spread(scale, self.block, qdata.shape)
        return [Expected("out", dense.float().to(self.dtype).double())]


@dataclass(frozen=True)
class DequantizeCase(_MatrixCase):
    block: Block = ROW

    def operands(self) -> tuple[Tensor, Tensor]:
        generator, shape = self.generator(), (self.rows, self.columns)
        codes = (torch.randperm(math.prod(shape), generator=generator) % 256).to(torch.uint8).view(shape)
        if self.gate != NON_FINITE:
            codes[~widened(codes.view(self.fp8)).isfinite()] = 1
        grid, binades = grid_shape(shape, self.block), 8 if self.dtype == FP16 else 50
        scale = powers_of_two(-binades, binades, grid, generator) * (1 + torch.rand(grid, generator=generator))
        return codes.view(self.fp8), scale / FORMATS[self.fp8].largest

    def call(self, memory: Memory) -> Dequantize:
        qdata, scale = (memory.place(tensor, self.layout, self.zero_rows) for tensor in self.operands())
        return Dequantize(qdata, scale, self.block, self.dtype)

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        qdata, scale = self.operands()
        dense = widened(qdata) * oracle.spread(scale, self.block, qdata.shape)
        return [Expected("out", dense.float().to(self.dtype).double())]


@dataclass(frozen=True)
class RoundingCase(_MatrixCase):
    first_index: int = 0

    def call(self, memory: Memory) -> StochasticRound:
        x = memory.place(self.dense(12), self.layout, self.zero_rows)
        return StochasticRound(x, self.fp8, memory.place(_SEED), self.first_index)

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        first_index = self.first_index + self.zero_rows * self.columns
        return [Expected("qdata", oracle.rounded_stochastically(self.dense(12).double(), self.fp8, _SEED, first_index))]


@dataclass(frozen=True)
class MergeCase(_MatrixCase):
    block: Block = ROW
    ranks: tuple[int, ...] = (16,)
    first_index: int = 0

    def operands(self) -> tuple[Tensor, Tensor, list[Adapter]]:
        """Returns operands in which some blocks outgrow their scales, and others do not."""
        generator, shape = self.generator(), (self.rows, self.columns)
        qdata, grid = normal_codes(shape, self.fp8, generator), grid_shape(shape, self.block)
        scale = powers_of_two(-2, 8, grid, generator) * (1 + torch.rand(grid, generator=generator))
        adapters = []
        for index, rank in enumerate(self.ranks):
            up, down = (torch.randn(size, generator=generator) for size in ((self.rows, rank), (rank, self.columns)))
            adapters.append((up.to(self.dtype), down.to(self.dtype), 0.375 - index))
        if self.gate == NON_FINITE:
            plant_non_finite_codes(qdata)
            adapters[0][0][self.rows // 2, 0], adapters[0][1][-1, self.columns // 2] = math.nan, math.inf
        return qdata, scale / FORMATS[self.fp8].largest, adapters

    def call(self, memory: Memory) -> MergeLora:
        qdata, scale, adapters = self.operands()
        qdata, scale = (memory.place(tensor, self.layout, self.zero_rows) for tensor in (qdata, scale))
        placed = tuple(
            (memory.place(up, self.layout, self.zero_rows), memory.place(down, self.layout), strength)
            for up, down, strength in adapters
        )
        return MergeLora(qdata, scale, self.block, placed, memory.place(_SEED), self.first_index)

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        # Each `widened` is one rounding to float32.
        qdata, scale, adapters = self.operands()
        merged = widened(widened(qdata) * oracle.spread(scale, self.block, qdata.shape))
        for up, down, strength in adapters:
            update = torch.zeros_like(merged)
            for column, row in zip(up.double().T, down.double(), strict=True):
                update = widened(update + widened(column.outer(row)))
            merged = widened(merged + widened(update * strength))
        amax, scale = oracle.block_amax(merged, self.block), scale.double()
        scale = scale.where(amax <= widened(scale * FORMATS[self.fp8].largest), oracle.fitting_scale(amax, self.fp8))
        scales = oracle.spread(scale, self.block, qdata.shape)
        first_index = self.first_index + self.zero_rows * self.columns
        codes = oracle.rounded_stochastically(widened(merged * widened(1 / scales)), self.fp8, _SEED, first_index)
        # Under a NaN scale, every code means NaN.
        return [Expected("qdata", codes, torch.where(scales.isnan(), math.inf, 0.0)), Expected("scale", scale)]


QUANTIZE = [
    QuantizeCase(33, 4096),
    QuantizeCase(1, 1, dtype=FP32),
    QuantizeCase(67, 53, dtype=FP16, fp8=E5M2, layout="odd"),
    QuantizeCase(3, 14336, bounds=(0.5, 2.0)),
    QuantizeCase(19, 1000, (1, 128), layout="padded"),
    QuantizeCase(7, 71, (1, 20), dtype=FP32, fp8=FNUZ),
    QuantizeCase(9, 1031, TENSOR, stored_scale=0.013),
    QuantizeCase(131, 257, BLOCK),
    QuantizeCase(31, 33, TENSOR, layout="transposed"),
    QuantizeCase(19, 1000, (1, 128), gate=NON_FINITE),
    QuantizeCase(67, 53, gate=NON_FINITE, dtype=FP16, fp8=E5M2),
    QuantizeCase(7, 71, (1, 20), gate=NON_FINITE, dtype=FP32, fp8=FNUZ),
    QuantizeCase(131, 257, BLOCK, gate=NON_FINITE),
    QuantizeCase(64, 1024, TENSOR, stored_scale=1.0, has_every_value=True, gate=NON_FINITE),
    QuantizeCase(33, 4096, gate=REPEAT),
    QuantizeCase(515, 257, BLOCK, gate=REPEAT),
    QuantizeCase(8, 4096, zero_rows=2**19),
]
ROUND_TRIP = [RoundTripCase(19, 1024, (1, 32)), *(RoundTripCase(**vars(case)) for case in QUANTIZE)]
DEQUANTIZE = [
    DequantizeCase(131, 1032, BLOCK, layout="padded"),
    DequantizeCase(4, 1024, TENSOR),
    DequantizeCase(1, 1, dtype=FP16, fp8=E5M2),
    DequantizeCase(67, 1031, dtype=FP16, fp8=E5M2, layout="odd"),
    DequantizeCase(31, 71, (3, 20), dtype=FP32, fp8=FNUZ),
    DequantizeCase(45, 130, BLOCK, layout="transposed"),
    DequantizeCase(5, 256, gate=NON_FINITE),
    DequantizeCase(5, 257, gate=NON_FINITE, dtype=FP16, fp8=E5M2),
    DequantizeCase(5, 257, gate=NON_FINITE, dtype=FP32, fp8=FNUZ),
    DequantizeCase(131, 1032, BLOCK, gate=REPEAT),
    DequantizeCase(8, 4096, zero_rows=2**19),
]
STOCHASTIC_ROUND = [
    RoundingCase(41, 200, 2**35 - 4096),  # the counter carries into its second word
    RoundingCase(32, 256),
    RoundingCase(1, 1, dtype=FP16, fp8=E5M2),
    RoundingCase(67, 131, 5, dtype=FP16, fp8=E5M2, layout="odd"),
    RoundingCase(97, 211, 3, dtype=FP32, fp8=FNUZ, layout="transposed"),
    RoundingCase(8, 64, gate=NON_FINITE),
    RoundingCase(7, 53, gate=NON_FINITE, dtype=FP16, fp8=E5M2),
    RoundingCase(7, 53, gate=NON_FINITE, dtype=FP32, fp8=FNUZ),
    RoundingCase(256, 520, gate=REPEAT),
    RoundingCase(8, 4096, zero_rows=2**19),
]
MERGE_LORA = [
    MergeCase(65, 1032, ranks=(17,)),
    MergeCase(64, 128, first_index=2**35),
    MergeCase(257, 392, BLOCK, dtype=FP16, fp8=E5M2, layout="padded"),
    MergeCase(31, 131, (3, 20), (1, 5), 3, dtype=FP32, fp8=FNUZ, layout="odd"),
    MergeCase(257, 392, BLOCK, gate=NON_FINITE, dtype=FP16, fp8=E5M2),
    MergeCase(31, 131, (3, 20), (1, 5), gate=NON_FINITE, dtype=FP32, fp8=FNUZ),
    MergeCase(65, 1032, gate=REPEAT),
    MergeCase(8, 4096, ranks=(2,), zero_rows=2**19),
]
_CASES = {
    "quantize": QUANTIZE,
    "dequantize": DEQUANTIZE,
    "round_trip": ROUND_TRIP,
    "stochastic_round": STOCHASTIC_ROUND,
    "merge_lora": MERGE_LORA,
}

_NEAREST = Bug("nearest in place of stochastic rounding")
_HALF_STEPS = "true ? uint4{0x80008000, 0x80008000, 0x80008000, 0x80008000} : {old}"
CONTROLS = [
    patched("cuda_quantize", LOST_NAN, "ptx.cuh", "max.NaN.f32", "max.f32"),
    patched("cuda_round_trip", LOST_NAN, "ptx.cuh", "max.NaN.f32", "max.f32"),
    patched("cuda_stochastic_round", _NEAREST, "stochastic_round.cu", "random_for_eight", _HALF_STEPS),
    patched("cuda_merge_lora", _NEAREST, "merge_lora.cu", "random_for_eight", _HALF_STEPS),
    patched("cpu_portable_stochastic_round", _NEAREST, "stochastic_round.cpp", "2 * random + 1", "Ints{} + 0x10000"),
]


def cases(operation: Operation, kernel: Kernel, every_tiling: bool) -> Any:
    return _CASES[operation.name]
