"""The cases and controls for the steps around a mixture's products. All but the activation must be exact."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from float8.contract import oracle
from float8.contract.case import E4M3, FP16, FP32, NON_FINITE, REPEAT, ROW, SHAPES, Case, plant_non_finite_values
from float8.contract.controls import LOST_NAN, LOW_PRECISION, ROUNDED_IN_CUDA, WRONG_EXPERT, patched
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, widened
from float8.kernels.experts.contract.mixture import FUNCTIONS
from float8.kernels.experts.problems import Activate, ActivateQuantize, ScatterRows, SortByExpert, WeightedSum
from float8.kernels.kernel import Arithmetic, Kernel
from float8.kernels.registry import Operation
from float8.recipe import Block
from float8.reference.routing import Activation


@dataclass(frozen=True)
class _StepCase(Case):
    tokens: int
    columns: int = 8
    top_k: int = 1

    def values(self, rows: int, columns: int) -> Tensor:
        x = 3 * torch.randn(rows, columns, generator=self.generator())
        if self.gate == NON_FINITE:
            plant_non_finite_values(x)
        return x.to(self.dtype)

    def positions(self) -> Tensor:
        return torch.randperm(self.tokens * self.top_k, generator=self.generator()).int().view(-1, self.top_k)

    @abc.abstractmethod
    def arguments(self) -> Any:
        """Returns the step's call, with its tensors on the CPU."""

    def call(self, memory: Memory) -> Any:
        call = self.arguments()
        return call._make(memory.place(each) if isinstance(each, Tensor) else each for each in call)


@dataclass(frozen=True)
class SortCase(_StepCase):
    experts: int = 8

    def arguments(self) -> Any:
        ids = torch.randint(-1, self.experts + 2, (self.tokens, self.top_k), generator=self.generator())
        return SortByExpert(ids, self.experts)

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        ids = [each if 0 <= each < self.experts else self.experts for each in self.arguments()[0].flatten().tolist()]
        positions = torch.empty(len(ids), dtype=torch.float64)
        positions[sorted(range(len(ids)), key=ids.__getitem__)] = torch.arange(len(ids)).double()
        offsets = torch.tensor([ids.count(expert) for expert in range(self.experts)]).cumsum(0).double()
        return [Expected("positions", positions.view(-1, self.top_k)), Expected("offsets", offsets)]


@dataclass(frozen=True)
class ScatterCase(_StepCase):
    scale_columns: int = 0

    def arguments(self) -> Any:
        scale = self.values(self.tokens, self.scale_columns).float() if self.scale_columns else None
        return ScatterRows(self.values(self.tokens, self.columns), scale, self.positions())

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        *matrices, positions = self.arguments()
        found = []
        for name, matrix in zip(("out", "scale"), matrices, strict=True):
            if matrix is not None:
                found.append(Expected(name, torch.empty(positions.numel(), matrix.shape[1], dtype=torch.float64)))
                found[-1].values[positions] = widened(matrix)[:, None]
        return found


@dataclass(frozen=True)
class ActivationCase(_StepCase):
    activation: Activation = Activation("silu", gated=True)  # noqa: RUF009
    block: Block | None = None  # of the scales, if the result is quantized

    def arguments(self) -> Any:
        x = self.values(self.tokens, self.columns << self.activation.gated)
        x[x.isinf()] = torch.nan  # what a function gives for inf differs between torch's own devices
        return (
            ActivateQuantize(x, self.activation, self.block, self.fp8) if self.block else Activate(x, self.activation)
        )

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        x, dense = widened(self.arguments()[0]), torch.finfo(self.dtype)
        gates, factors = x.chunk(2, 1) if self.activation.gated else (x, torch.ones(()))
        values = FUNCTIONS[self.activation.function](gates) * factors
        # One rounding, and float32's error in a function that is about as large as its argument.
        bound = dense.eps / 2 * values.abs().clamp(min=dense.smallest_normal) + 2.0**-20 * (gates * factors).abs()
        if not self.block:
            return [Expected("out", values, bound)]
        scale = oracle.fitting_scale(oracle.block_amax(values, self.block), self.fp8)
        codes, fp8 = values / oracle.spread(scale, self.block, values.shape), torch.finfo(self.fp8)
        code_bound = (fp8.eps / 2 + 2 * dense.eps) * codes.abs().clamp(min=fp8.smallest_normal)
        return [Expected("qdata", codes, code_bound), Expected("scale", scale, dense.eps * scale)]


@dataclass(frozen=True)
class SumCase(_StepCase):
    is_sorted: bool = True
    weight_dtype: torch.dtype = FP32

    def arguments(self) -> Any:
        weights = torch.rand(self.tokens, self.top_k, generator=self.generator()).to(self.weight_dtype)
        positions = self.positions() if self.is_sorted else None
        return WeightedSum(self.values(weights.numel(), self.columns), weights, positions)

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        x, weights, positions = self.arguments()
        rows = widened(x)[torch.arange(len(x)).view(weights.shape) if positions is None else positions]
        total = torch.zeros(self.tokens, self.columns, dtype=torch.float64)
        for choice in range(self.top_k):  # each `widened` is one rounding to float32
            total = widened(total + widened(rows[:, choice] * widened(weights[:, choice, None])))
        return [Expected("out", total.float().to(self.dtype).double())]


def _at_gates(case: _StepCase, *others: _StepCase) -> list[_StepCase]:
    return [case, replace(case, gate=NON_FINITE), replace(case, gate=REPEAT), *others]


_CASES: dict[str, Sequence[Case]] = {
    "sort_by_expert": [
        SortCase(37, top_k=3),
        SortCase(1, experts=1),
        SortCase(1031, top_k=8, experts=131),
        SortCase(517, top_k=4, gate=REPEAT),
    ],
    "scatter_rows": _at_gates(
        ScatterCase(37, 264, 3), ScatterCase(1, dtype=FP16), ScatterCase(19, 400, 8, 4, dtype=E4M3)
    ),
    "activate": _at_gates(
        ActivationCase(37, 264),
        *(ActivationCase(5, activation=Activation(name), gate=NON_FINITE, dtype=FP16) for name in FUNCTIONS),
        *(ActivationCase(19, 72, activation=Activation(name, gated=True)) for name in FUNCTIONS),
    ),
    "activate_quantize": _at_gates(
        ActivationCase(37, 768, block=ROW),
        ActivationCase(19, 400, block=(1, 128), dtype=FP16),
        ActivationCase(3, 14336, block=ROW),
        ActivationCase(7, 53, activation=Activation("relu2"), block=ROW),
    ),
    "weighted_sum": _at_gates(SumCase(37, 264, 3), SumCase(1, 8, 8, is_sorted=False, weight_dtype=FP16, dtype=FP16)),
}

_TERM = "values[j] * weights[i]"
CONTROLS = [
    patched("cuda_sort_by_expert", WRONG_EXPERT, "sort_by_expert.cu", "= position + own;", "= position + own - 1;"),
    patched(
        "cuda_activate",
        LOST_NAN,
        "activation.cuh",
        "= activation_of(values[i])",
        "= fmaxf(activation_of(values[i]), -1.f)",
    ),
    patched(
        "cuda_weighted_sum",
        LOW_PRECISION._replace(gate=SHAPES),
        "weighted_sum.cu",
        f"+= {_TERM}",
        "= " + ROUNDED_IN_CUDA(f"sums[j] + {_TERM}"),
    ),
]


def cases(operation: Operation, kernel: Kernel, every_tiling: bool) -> Sequence[Case]:
    return _CASES[operation.name]
