"""The registry of kernels, and the choice of one for a product: of those that can, the one that should be fastest."""

import fnmatch
import functools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from float8.kernels import casts, cpu, proof
from float8.kernels.experts import steps as routing
from float8.kernels.gemm import activations, fallback, grouped, mxfp8, precompile, scaled_mm
from float8.kernels.gemm.cuda import decode, mma_gemm, sm90_dequant_gemm, sm90_gemm, sm90_mixed_gemm
from float8.kernels.gemm.problem import Matmul, MatmulOptions, Multiply, Operands, describe_matmul, signature
from float8.kernels.kernel import DISABLING_VARIABLE, Kernel, MatmulKernel, Tiling, disabling_globs


def multiply(operands: Operands, options: MatmulOptions) -> list[Tensor]:
    return plan(*signature(operands), options)(operands)


# Of equal estimates, or of none, the first wins.
MATMULS: list[MatmulKernel] = [
    sm90_mixed_gemm.KERNEL,
    sm90_gemm.KERNEL,
    sm90_dequant_gemm.KERNEL,
    decode.KERNEL,
    mma_gemm.MIXED,
    mma_gemm.FP8,
    *scaled_mm.KERNELS,
    mxfp8.KERNEL,
    *cpu.MATMULS,
    fallback.DEQUANTIZED,
    fallback.REFERENCE,
    sm90_mixed_gemm.GROUPED,
    sm90_gemm.GROUPED,
    sm90_dequant_gemm.GROUPED,
    decode.GROUPED,
    mma_gemm.GROUPED_MIXED,
    mma_gemm.GROUPED_FP8,
    grouped.one_by_one(multiply),
]


def registry() -> list[Kernel]:
    return [*MATMULS, *(kernel for kernels in (casts.BY_JOB | routing.BY_JOB).values() for kernel in kernels)]


def refusal(kernel: MatmulKernel, p: Matmul) -> str | None:
    """Why the kernel cannot do the product of one weight, short of trying it."""
    if p.grouping not in kernel.groupings:
        return f"takes no experts by {p.grouping}" if p.grouping else "takes only stacked experts"
    if 0 in (p.m, p.n, p.k, p.groups) and not kernel.is_reference:
        return "the product is empty"
    reason = kernel.disabled_reason() or kernel.refusal(p)
    return reason or (activations.objection_to_fp8(p) if kernel.multiplies_fp8 else None)


def ranked(p: Matmul) -> list[MatmulKernel]:
    """The kernels that can do the product, the best first."""
    able = [kernel for kernel in MATMULS if refusal(kernel, p) is None]
    prefers_fp8 = p.activations == "auto" and p.rows_per_group >= activations.MANY_ROWS
    return sorted(able, key=lambda kernel: (prefers_fp8 and not kernel.multiplies_fp8, kernel.microseconds(p)))


def failure(kernel: MatmulKernel, p: Matmul) -> str | None:
    """What goes wrong when a kernel that does not refuse the product is tried."""
    return proof.reported(kernel, kernel.trial(p) or proof.product_failure(kernel, p, prepare))


def choose(p: Matmul) -> MatmulKernel:
    _warn_of_idle_globs(*disabling_globs())
    return next(kernel for kernel in ranked(p) if failure(kernel, p) is None)


def prepare(kernel: MatmulKernel, p: Matmul, *tiling: Tiling) -> Multiply:
    """The kernel's function, behind whatever turns x into the form that it takes."""
    if kernel.multiplies_fp8:
        return activations.as_fp8(p, kernel.run(p, *tiling))
    if p.x_is_fp8:
        return activations.widened(p, kernel.run(replace(p, x_is_fp8=False, activations="none"), *tiling))
    return kernel.run(p, *tiling)


@functools.lru_cache(maxsize=4096)
def plan(*call: Any) -> Multiply:
    """The function that multiplies, for the arguments of `describe_matmul`."""
    p = describe_matmul(*call)
    launches: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
    kernels = [choose(alone) for alone in p.apart()]
    for index, (kernel, alone) in enumerate(zip(kernels, p.apart(), strict=True)):
        launches[kernel.name, kernel.sharing_key(alone) if kernel.sharing_key else index].append(index)
        if kernel.variant and p.grouping != "ids":
            precompile.for_other_row_counts(replace(alone, batch_shape=(), x_is_fp8=False), _variants)
    functions = [
        (members, prepare(kernels[members[0]], replace(p, weights=tuple(p.weights[i] for i in members))))
        for members in launches.values()
    ]
    return functions[0][1] if len(functions) == 1 else functools.partial(_multiply_in_turn, functions)


def _multiply_in_turn(functions: list[tuple[list[int], Multiply]], operands: Operands) -> list[Tensor]:
    outs: dict[int, Tensor] = {}
    for members, function in functions:
        weights, biases = tuple(operands.weights[i] for i in members), tuple(operands.biases[i] for i in members)
        outs.update(zip(members, function(operands._replace(weights=weights, biases=biases)), strict=True))
    return [outs[index] for index in range(len(outs))]


def _variants(p: Matmul) -> Iterator[Any]:
    """The CUDA kernels that a product would compile."""
    kernel = ranked(p)[0]
    if kernel.multiplies_fp8 and activations.has_cuda_quantizer(p):
        yield activations.quantizer_variant(p)
    if kernel.variant:
        yield kernel.variant(p)


@functools.cache
def _warn_of_idle_globs(*globs: str) -> None:
    names = [kernel.name for kernel in registry()]
    if idle := [glob for glob in globs if not fnmatch.filter(names, glob)]:
        message = f"{DISABLING_VARIABLE} has {', '.join(idle)}, which no kernel matches. They are {', '.join(names)}"
        warnings.warn(message, stacklevel=1)
