"""The cases for products of groups of rows with stacked experts."""

from dataclasses import dataclass, replace

import torch

from float8.contract.case import BLOCK, FP32, NON_FINITE, REPEAT, SHAPES, SUMS, Call
from float8.contract.memory import Memory
from float8.contract.oracle import Expected
from float8.contract.products import ProductCase, operands
from float8.kernels.device import Device
from float8.kernels.kernel import Arithmetic, Kernel
from float8.kernels.problem import Operands
from float8.quantized import Quantized


@dataclass(frozen=True)
class GroupedCase(ProductCase):
    """Each expert has a ProductCase of its own, and takes its group's rows of that one's x."""

    has_bias: bool = False
    offsets: tuple[int, ...] = ()

    def experts(self) -> list[tuple[ProductCase, slice]]:
        spans = map(slice, (0, *self.offsets), self.offsets)
        return [(replace(self, offsets=(index,)), rows) for index, rows in enumerate(spans)]

    def bind(self, kernel: Kernel, device: Device, memory: Memory) -> Call:
        x, inputs = torch.ones(self.m, self.k, dtype=self.dtype), [operands(case) for case, _ in self.experts()]
        for own, (_, rows) in zip(inputs, self.experts(), strict=True):
            x[rows] = own.x[rows]
        qdata, scale = torch.stack([own.qdata for own in inputs]), torch.stack([own.scale for own in inputs])
        weight = Quantized(memory.place(qdata), memory.place(scale), self.block)
        placed = Operands(memory.place(x), (weight,), offsets=memory.place(torch.tensor(self.offsets).int()))
        multiply = self.prepared(kernel, device, placed)
        return lambda: multiply(placed)

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        values, bound = torch.zeros(2, self.m, self.n, dtype=torch.float64)
        for case, rows in self.experts():
            (own,) = ProductCase.expected(case, arithmetic)
            values[rows], bound[rows] = own.values[rows], torch.as_tensor(own.bound)[rows]
        return [Expected("out", values, bound)]


# In float32, and on the hard sums, every kernel that an expert may meet rounds alike.
_RAGGED = GroupedCase(23, 72, 272, BLOCK, dtype=FP32, offsets=(5, 5, 20))
CASES = [
    *(replace(_RAGGED, gate=gate) for gate in (SHAPES, NON_FINITE, REPEAT)),
    replace(_RAGGED, m=2, offsets=(0, 1, 1, 2), gate=REPEAT),
    GroupedCase(7, 16, 4096, offsets=(0, 7), gate=SUMS),
]
