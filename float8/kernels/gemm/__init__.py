"""The product of activations with fp8 weights: one, several siblings, or stacked experts."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from float8.kernels.gemm import (
    activations,
    cpu,
    example,
    fallback,
    grouped,
    precompile,
    rounded,
    scaled_mm,
    scaled_mm_mxfp8,
)
from float8.kernels.gemm.cuda import decode, mma_gemm, sm90_dequant_gemm, sm90_gemm, sm90_mixed_gemm
from float8.kernels.gemm.kernel import MatmulKernel
from float8.kernels.gemm.problem import Matmul, Multiply, Operands, describe_matmul
from float8.kernels.kernel import Tiling
from float8.kernels.registry import Operation
from float8.kernels.runtime.device import Device


class _MatmulOperation(Operation):
    """Its call is Operands, and its problem a Matmul."""

    def describe(self, specs: Operands) -> Matmul:
        return describe_matmul(specs)

    def device(self, p: Matmul) -> Device:
        return p.device

    def refusal(self, kernel: MatmulKernel, p: Matmul) -> str | None:
        if p.grouping not in kernel.groupings:
            return f"takes no experts by {p.grouping}" if p.grouping else "takes only stacked experts"
        if 0 in (p.m, p.n, p.k, p.groups) and not kernel.is_reference:
            return "the product is empty"
        return super().refusal(kernel, p) or (activations.objection_to_fp8(p) if kernel.multiplies_fp8 else None)

    def fastest_first(self, kernels: list[MatmulKernel], p: Matmul) -> list[MatmulKernel]:
        if mma_gemm.MXFP8 in kernels:
            return sorted(kernels, key=lambda kernel: _microseconds_with_any_scales(kernel, p))
        in_fp8 = [kernel for kernel in kernels if kernel.multiplies_fp8]
        if in_fp8 and p.activations == "auto" and p.rows_per_group >= activations.MANY_ROWS:
            return super().fastest_first(in_fp8, p) + [kernel for kernel in kernels if not kernel.multiplies_fp8]
        return super().fastest_first(kernels, p)

    def prepare(self, kernel: MatmulKernel, p: Matmul, tiling: Tiling | None = None) -> Multiply:
        """Returns the kernel's function, behind whatever turns x into the form that it takes."""
        if kernel.multiplies_fp8:
            return activations.as_fp8(p, super().prepare(kernel, p, tiling))
        if p.x_is_fp8:
            wide = replace(p, x_is_fp8=False, activations="none")
            return activations.widened(p, super().prepare(kernel, wide, tiling))
        return super().prepare(kernel, p, tiling)

    def prepare_best(self, p: Matmul) -> Multiply:
        """Plans for each weight the kernel that it would get alone. Siblings share a launch where that kernel can."""
        launches: dict[tuple[MatmulKernel, Hashable], list[int]] = defaultdict(list)
        for index, alone in enumerate(p.apart()):
            kernel = self.choose(alone)
            launches[kernel, kernel.sharing_key(alone) if kernel.sharing_key else index].append(index)
            if (kernel.tilings or kernel is _ROUNDED) and p.grouping != "ids" and not p.is_transient:
                tiled = rounded.in_16_bits(alone) if kernel is _ROUNDED else alone
                precompile.for_other_row_counts(self, replace(tiled, batch_shape=(), x_is_fp8=False))
        functions = [
            (members, self.prepare(kernel, replace(p, weights=tuple(p.weights[i] for i in members))))
            for (kernel, _), members in launches.items()
        ]
        return functions[0][1] if len(functions) == 1 else functools.partial(_multiply_in_turn, functions)

    def example(self, kernel: MatmulKernel, sample: Matmul) -> tuple[Operands, list[Tensor]]:
        return example.random_product(kernel, sample)


def _microseconds_with_any_scales(kernel: MatmulKernel, p: Matmul) -> float:
    """Planning cannot see whether scales are powers of two. If not, the portable GEMM redoes torch's whole product."""
    redoing = mma_gemm.MXFP8.microseconds(p) if kernel is scaled_mm_mxfp8.KERNEL else 0
    return kernel.microseconds(p) + redoing


def _multiply_in_turn(functions: list[tuple[list[int], Multiply]], operands: Operands) -> list[Tensor]:
    outs: dict[int, Tensor] = {}
    for members, function in functions:
        weights, biases = tuple(operands.weights[i] for i in members), tuple(operands.biases[i] for i in members)
        outs.update(zip(members, function(operands._replace(weights=weights, biases=biases)), strict=True))
    return [outs[index] for index in range(len(outs))]


_ROUNDED = rounded.before_another(lambda: MATMUL)
MATMUL: Operation = _MatmulOperation(
    "matmul",
    [
        sm90_mixed_gemm.KERNEL,
        sm90_gemm.KERNEL,
        sm90_dequant_gemm.KERNEL,
        decode.KERNEL,
        mma_gemm.MIXED,
        mma_gemm.FP8,
        mma_gemm.MXFP8,
        *scaled_mm.KERNELS,
        scaled_mm_mxfp8.KERNEL,
        _ROUNDED,
        *cpu.KERNELS,
        fallback.DEQUANTIZED,
        fallback.REFERENCE,
        sm90_mixed_gemm.GROUPED,
        sm90_gemm.GROUPED,
        sm90_dequant_gemm.GROUPED,
        decode.GROUPED,
        mma_gemm.GROUPED_MIXED,
        mma_gemm.GROUPED_FP8,
        mma_gemm.GROUPED_MXFP8,
        grouped.one_by_one(lambda operands: MATMUL(operands)),
    ],
    contract=f"{__name__}.contract",
)
