"""The cases and controls for a whole mixture: both products, with the activation between them.

The first product's terms are few bits wide, so its sums are exact in any order and the hidden rows are known.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from float8.contract import oracle
from float8.contract.case import BLOCK, E5M2, FP16, NON_FINITE, REPEAT, ROW, SHAPES, TENSOR, Case, normal_codes
from float8.contract.controls import DROPPED_TAIL, LOST_NAN, NEIGHBOUR, WRONG_EXPERT, patched
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, Operand, widened
from float8.kernels.experts.problems import Experts, Mixture
from float8.kernels.kernel import Arithmetic, Kernel, Run, Tiling
from float8.kernels.registry import Operation
from float8.recipe import FORMATS, Block, Quantized, grid_shape
from float8.reference.routing import Activation

FUNCTIONS = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x / 2 * (-x / math.sqrt(2)).erfc(),
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}
_EXACT_FUNCTIONS = "relu", "relu2"  # in float32


class _Stack(NamedTuple):
    qdata: Tensor
    scale: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class MixtureCase(Case):
    sizes: tuple[int, ...]  # how many choices each expert gets. Some more go to none
    block: Block = ROW
    activation: Activation = Activation("relu", gated=True)  # noqa: RUF009
    hidden: int = 272
    width: int = 144
    top_k: int = 3
    has_bias: bool = True

    def operands(self) -> tuple[Tensor, Tensor, _Stack, _Stack]:
        generator, sizes = self.generator(), self.sizes

        def integers(low: int, high: int, *shape: int) -> Tensor:
            return torch.randint(low, high + 1, shape, generator=generator).float()

        def stack(qdata: Tensor, unit: float) -> _Stack:
            """Makes experts whose scales and codes have four bits each, so that bfloat16 holds their products."""
            scale = integers(8, 15, *grid_shape(qdata.shape, self.block)) * unit
            return _Stack(
                qdata, scale, (integers(-7, 7, *qdata.shape[:2]) / 8).to(self.dtype) if self.has_bias else None
            )

        owners = [expert for expert, size in enumerate(sizes) for _ in range(size)] + [-1, 2**40]
        ids = torch.tensor(owners + [len(sizes)] * (-len(owners) % self.top_k))
        ids = ids[torch.randperm(len(ids), generator=generator)].view(-1, self.top_k)
        x = (integers(-7, 7, len(ids), self.hidden) / 4).to(self.dtype)
        up = stack(integers(-7, 7, len(sizes), self.width << self.activation.gated, self.hidden).to(self.fp8), 2**-9)
        codes = normal_codes((len(sizes), self.hidden, self.width), self.fp8, generator)
        down = stack(codes, 2.0 ** -math.ceil(math.log2(4 * FORMATS[self.fp8].largest)))
        if self.gate == NON_FINITE:
            x[1:2, -1] = torch.nan
            up.qdata.view(torch.uint8)[-1, -1, 0] = down.qdata.view(torch.uint8)[0, 0, -1] = FORMATS[self.fp8].nan_code
        return x, ids, up, down

    def call(self, memory: Memory) -> Mixture:
        x, ids, *stacks = self.operands()
        up, down = (
            Experts(
                Quantized(memory.place(qdata), memory.place(scale), self.block),
                None if bias is None else memory.place(bias),
            )
            for qdata, scale, bias in stacks
        )
        return Mixture(
            memory.place(x), memory.place(ids), memory.place(torch.zeros(ids.shape)), up, down, self.activation
        )

    def outputs(self, run: Run, call: Mixture) -> list[Tensor]:
        """Runs each choice with a weight of its own alone, so that no sum can hide an error in its row."""
        weights = torch.eye(self.top_k, device=call.x.device)[:, None].expand(-1, len(call.x), -1)
        return [torch.stack([run(call._replace(weights=each.contiguous())) for each in weights], dim=1)]

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        x, ids, up, down = self.operands()
        values, bound = torch.zeros(2, ids.numel(), self.hidden, dtype=torch.float64)
        for expert in range(len(up.qdata)):
            (choices,) = (ids.flatten() == expert).nonzero(as_tuple=True)
            if len(choices):
                first, _ = self._product(widened(x[choices // self.top_k]), up, expert)
                hidden, doubt = self._activated(widened(first.values.to(self.dtype)))
                second, weight = self._product(hidden, down, expert)
                error = doubt.nan_to_num() @ weight.abs().nan_to_num().T
                values[choices] = second.values
                bound[choices] = second.bound + error * (1 + torch.finfo(self.dtype).eps)
        values, bound = (each.view(*ids.shape, self.hidden) for each in (values, bound))
        return [Expected("out", values + 0 * values.sum(1, keepdim=True), bound)]  # a weight of 0 keeps a NaN

    def _product(self, rows: Tensor, stack: _Stack, expert: int) -> tuple[Expected, Tensor]:
        """Gives the rows' product with one expert, and that expert's dense weight."""
        codes, bias = widened(stack.qdata[expert]), None if stack.bias is None else stack.bias[expert]
        weight = Operand(codes, oracle.spread(stack.scale[expert].double(), self.block, codes.shape))
        result = oracle.product(Operand(rows, torch.ones_like(rows)), weight, bias, self.dtype, Arithmetic())
        return result, weight.codes * weight.scales

    def _activated(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the hidden rows, and how far a kernel's may be from them: it may round the other way."""
        gates, factors = rows.chunk(2, 1) if self.activation.gated else (rows, torch.ones(()))
        values, dense = FUNCTIONS[self.activation.function](gates) * factors, torch.finfo(self.dtype)
        doubt = dense.eps * values.abs().clamp(min=dense.smallest_normal) + 2.0**-20 * (gates * factors).abs()
        return widened(values.float().to(self.dtype)), doubt * (self.activation.function not in _EXACT_FUNCTIONS)


def _at_edges(tiling: Tiling, block: Block) -> MixtureCase:
    """Experts get no rows, one, and just over, just as many as and just under a tile's. Two blocks take all tiles."""
    rows = tiling.shape[0]
    return MixtureCase((rows + 1, 0, rows, 1, rows - 1, 3), block, tiling=tiling, multiprocessors=2)


def cases(operation: Operation, kernel: Kernel, every_tiling: bool) -> list[MixtureCase]:
    small = MixtureCase((5, 0, 19), multiprocessors=64)  # some blocks wait for others' tiles, and some get none
    return [
        *(_at_edges(tiling, block) for tiling in kernel.tilings for block in (BLOCK, ROW)),
        *(replace(small, gate=gate, block=block) for gate in (NON_FINITE, REPEAT) for block in (BLOCK, ROW)),
        replace(small, activation=Activation("silu", gated=True), hidden=1296, has_bias=False, top_k=1),
        replace(small, activation=Activation("relu2"), block=BLOCK, dtype=FP16, fp8=E5M2),
        replace(small, activation=Activation("gelu"), block=TENSOR, hidden=16, width=16),
        replace(small, sizes=(0, 0)),
        *(replace(small, sizes=(2, 0, 3), top_k=7, gate=gate) for gate in (SHAPES, NON_FINITE, REPEAT)),  # one token
    ]


_NAME, _FILE = "sm90_feed_forward", "sm90_feed_forward.cu"
CONTROLS = [
    # Only the expert's weights are wrong: with the wrong count of finished tiles, the kernel would wait for ever.
    patched(_NAME, WRONG_EXPERT, _FILE, "task.group * p.weight", "task.group / 2 * p.weight"),
    patched(_NAME, NEIGHBOUR, "matmul.cuh", "min(step,", "min(step - (step > 0),"),
    patched(_NAME, DROPPED_TAIL, _FILE, "(product(a).k + STEP - 1) / STEP", "product(a).k / STEP"),
    patched(_NAME, LOST_NAN, "activation.cuh", "eight.narrow(", "for (float& v : values) v = fmaxf(v, -9e4f);{old}"),
]
