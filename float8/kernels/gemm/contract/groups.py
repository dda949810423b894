"""The cases for products of rows with stacked experts."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from float8.contract.case import BLOCK, E5M2, FP16, FP32, NON_FINITE, REPEAT, ROW, SHAPES, SUMS, TENSOR
from float8.contract.memory import Memory
from float8.contract.oracle import Expected
from float8.kernels.gemm.contract.products import SUMS_K, ProductCase, operands, placement
from float8.kernels.gemm.kernel import MatmulKernel, ScaleLayout
from float8.kernels.gemm.problem import Operands
from float8.kernels.kernel import Arithmetic, Tiling
from float8.recipe import Quantized

_EXPERTS_OF_IDS = 4


@dataclass(frozen=True)
class GroupedCase(ProductCase):
    """Each expert has a ProductCase of its own, from whose x it takes its rows."""

    sizes: tuple[int, ...] = ()  # of the groups. The rows that are left belong to none
    ids: tuple[int, ...] = ()  # or else each row's expert

    def experts(self) -> list[tuple["GroupedCase", Tensor]]:
        """Gives each expert's case, and which rows are its own."""
        owners = self.ids or [expert for expert, size in enumerate(self.sizes) for _ in range(size)]
        owned = torch.tensor([*owners, *[-1] * (self.m - len(owners))])
        return [(replace(self, sizes=(i,)), owned == i) for i in range(len(self.sizes) or _EXPERTS_OF_IDS)]

    def call(self, memory: Memory) -> Operands:
        x, inputs = torch.full((self.m, self.k), torch.nan, dtype=self.dtype), []
        for case, rows in self.experts():
            inputs.append(operands(case))
            x[rows] = inputs[-1].x[rows]
        _, codes, *stacks = (None if each[0] is None else torch.stack(each) for each in zip(*inputs, strict=True))
        scale, bias, input_scale = (None if stack is None else memory.place(stack) for stack in stacks)
        assert codes is not None and scale is not None
        weight = Quantized(memory.place(codes, self.layout), scale, self.block)
        placed = Operands(memory.place(x), (weight,), (bias,), input_scale, options=self.options)
        if self.ids:
            return placed._replace(ids=memory.place(torch.tensor(self.ids)[:, None]))
        return placed._replace(offsets=memory.place(torch.tensor([*itertools.accumulate(self.sizes)]).int()))

    def expected(self, arithmetic: Arithmetic) -> list[Expected]:
        values, bound = torch.zeros(2, self.m, self.n, dtype=torch.float64)
        for case, rows in self.experts():
            if rows.any():
                (own,) = ProductCase.expected(case, arithmetic)
                values[rows], bound[rows] = own.values[rows], torch.as_tensor(own.bound)[rows]
        return [Expected("out", values, bound)]


def _at_every_gate(case: GroupedCase) -> list[GroupedCase]:
    others = replace(case, gate=NON_FINITE), replace(case, gate=REPEAT, has_integers=False)
    return [case, *others, replace(case, gate=SUMS, k=SUMS_K, has_bias=False)]


_RAGGED = GroupedCase(23, 136, 400, sizes=(5, 0, 15))
_BY_IDS = GroupedCase(7, 136, 400, ids=(2, 0, 4, 2, 3, -1, 0))
COMMON = [
    *_at_every_gate(_RAGGED),
    *_at_every_gate(_BY_IDS),
    *_at_every_gate(replace(_RAGGED, block=BLOCK, activations="dynamic", has_integers=True)),
    replace(_RAGGED, k=384, block=(1, 32)),
    *_at_every_gate(replace(_RAGGED, block=(1, 32), activations="dynamic", has_integers=True, is_mxfp8=True)),
    replace(_RAGGED, block=BLOCK, dtype=FP16, fp8=E5M2),
    replace(_RAGGED, block=TENSOR, activations="static", has_integers=True, dtype=FP16),
    replace(_RAGGED, block=BLOCK, activations="static", has_integers=True, has_bias=False),
    replace(_BY_IDS, n=33, k=193, block=(5, 64), dtype=FP16),
    *(replace(_RAGGED, activations=mode, sizes=sizes) for mode in ("none", "dynamic") for sizes in ((0, 23), (0, 0))),
]
# In float32, and on the hard sums, every kernel that an expert may meet rounds alike.
FOR_ANY_KERNELS = [
    *(replace(case, dtype=FP32, gate=gate) for case in (_RAGGED, _BY_IDS) for gate in (SHAPES, NON_FINITE)),
    # In a graph each expert takes other rows too, and cuBLAS orders its sums by their number.
    *(
        replace(case, dtype=FP32, gate=REPEAT, is_the_same_in_a_graph=False)
        for case in (_RAGGED, _BY_IDS, replace(_RAGGED, m=2, sizes=(0, 1, 0, 1), block=BLOCK))
    ),
    GroupedCase(7, 16, SUMS_K, ROW, has_bias=False, sizes=(0, 7), gate=SUMS),
]


def edge_cases(kernel: MatmulKernel, tiling: Tiling, layout: ScaleLayout) -> list[GroupedCase]:
    """Groups of no rows, of one, and just over, at and under a tile's. Some rows are left."""
    (m, n, k), unit, mode = tiling.shape, kernel.n_multiple, "dynamic" if kernel.multiplies_fp8 else "none"
    sizes = m + 1, 0, m, 1, m - 1, 3
    long_k, short_k = (10 * k, 128) if layout.is_transposed else (9 * k + 16, 144)
    ragged = GroupedCase(sum(sizes) + 5, 128 + n + unit, long_k, layout.block, mode, True, sizes=sizes)
    ragged = replace(ragged, tiling=tiling, multiprocessors=2, layout=placement(layout))
    short = replace(ragged, n=n, k=short_k, multiprocessors=None)
    return [ragged, short, *(replace(short, gate=gate, has_integers=gate != REPEAT) for gate in (NON_FINITE, REPEAT))]
