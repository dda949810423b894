"""The cases for both products of a mixture's experts, with the activation between them.

The first product's terms are few bits wide, so its sums are exact in any order and the hidden rows are known.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from float8.contract import oracle
from float8.contract.case import BLOCK, E5M2, FP16, NON_FINITE, REPEAT, ROW, TENSOR, Call, Case, normal_codes, require
from float8.contract.memory import Memory
from float8.contract.oracle import Expected, Operand, widened
from float8.kernels.experts.cuda.sm90_feed_forward import SHAPES, Tiling
from float8.kernels.kernel import Arithmetic, Kernel
from float8.kernels.runtime.device import Device
from float8.recipe import FORMATS, Block, grid_shape
from float8.routing import Activation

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
class FeedForwardCase(Case):
    tiling: Tiling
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
            """Four bits of a scale and four of a code fit bfloat16, so it is the same wherever a kernel scales."""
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
            x[1, -1] = torch.nan
            up.qdata.view(torch.uint8)[-1, -1, 0] = down.qdata.view(torch.uint8)[0, 0, -1] = FORMATS[self.fp8].nan_code
        return x, ids, up, down

    def bind(self, kernel: Kernel, device: Device, memory: Memory) -> Call:
        x, ids, *stacks = self.operands()
        placed = (tuple(None if each is None else memory.place(each) for each in stack) for stack in stacks)
        arguments = memory.place(x), memory.place(ids), *placed, self.block, self.activation, self.tiling
        require(kernel.refusal(*arguments))
        return lambda: [kernel.run(*arguments)]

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
                values[choices], bound[choices] = (
                    second.values,
                    second.bound + error * (1 + torch.finfo(self.dtype).eps),
                )
        return [Expected("out", values, bound)]

    def _product(self, rows: Tensor, stack: _Stack, expert: int) -> tuple[Expected, Tensor]:
        """And the expert's weight."""
        codes, bias = widened(stack.qdata[expert]), None if stack.bias is None else stack.bias[expert]
        weight = Operand(codes, oracle.spread(stack.scale[expert].double(), self.block, codes.shape))
        result = oracle.product(Operand(rows, torch.ones_like(rows)), weight, bias, self.dtype, Arithmetic())
        return result, weight.codes * weight.scales

    def _activated(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden rows, and how far a kernel's may be from them: it may round the other way."""
        gates, factors = rows.chunk(2, 1) if self.activation.gated else (rows, torch.ones(()))
        values, dense = FUNCTIONS[self.activation.function](gates) * factors, torch.finfo(self.dtype)
        doubt = dense.eps * values.abs().clamp(min=dense.smallest_normal) + 2.0**-20 * (gates * factors).abs()
        return widened(values.float().to(self.dtype)), doubt * (self.activation.function not in _EXACT_FUNCTIONS)


def _at_edges(tiling: Tiling, block: Block) -> FeedForwardCase:
    """Experts with no rows, with one, and with just over, just as many as and just under a tile's."""
    return FeedForwardCase(tiling, (tiling.x_rows + 1, 0, tiling.x_rows, 1, tiling.x_rows - 1, 3), block)


# Of few blocks, each takes several tiles of both products. Of many, some wait for others' tiles, and some get none.
_SMALL = FeedForwardCase(Tiling(3, 16, blocks=64), (5, 0, 19))
CASES = [
    *(_at_edges(Tiling(*shape, blocks=2), block) for shape in SHAPES for block in (BLOCK, ROW)),
    *(replace(_SMALL, gate=gate, block=block) for gate in (NON_FINITE, REPEAT) for block in (BLOCK, ROW)),
    replace(_SMALL, activation=Activation("silu", gated=True), hidden=1296, has_bias=False, top_k=1),
    replace(_SMALL, activation=Activation("relu2"), block=BLOCK, dtype=FP16, fp8=E5M2),
    replace(_SMALL, activation=Activation("gelu"), block=TENSOR, hidden=16, width=16),
    replace(_SMALL, sizes=(0, 0)),
]
