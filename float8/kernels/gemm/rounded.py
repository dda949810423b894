"""Activations that must be quantized, where no tensor core takes them so: they are rounded, and multiplied in 16 bits.

Unlike `dequantize_matmul`, this never stores a dense weight, which is most of the time for few rows.
"""

from collections.abc import Callable
from dataclasses import replace

from float8.kernels import costs
from float8.kernels.gemm import activations
from float8.kernels.gemm.kernel import MatmulKernel
from float8.kernels.gemm.mxfp8 import MX
from float8.kernels.gemm.problem import Matmul, Multiply
from float8.kernels.kernel import Arithmetic
from float8.kernels.registry import Operation
from float8.kernels.runtime.cuda import compiler


def in_16_bits(p: Matmul) -> Matmul:
    """Returns the product that is left once x has been rounded."""
    return replace(p, activations="none")


def before_another(matmul: Callable[[], Operation]) -> MatmulKernel:
    """Returns a kernel that rounds x, and leaves the product to the best of the operation's other kernels."""

    def fastest(p: Matmul) -> MatmulKernel:
        return matmul().ranked(in_16_bits(p))[0]

    def refusal(p: Matmul) -> str | None:
        if reason := compiler.refusal(p.device):
            return reason
        if not p.must_quantize_activations or p.x_is_fp8:
            return "needs activations that have yet to be rounded, and always must be"
        if p.device.capability >= 89 and p.block[1] != MX[1]:
            return f"needs groups of {MX[1]} on a GPU with fp8 tensor cores, which take wider ones"
        return None if fastest(p).is_cuda else "needs a CUDA kernel to be the fastest for the product in 16 bits"

    def microseconds(p: Matmul) -> float:
        # No product is faster than a launch that reads the weight, though decode's estimate for a few rows is.
        product = max(fastest(p).microseconds(in_16_bits(p)), costs.streaming(p.device, p.weight_bytes))
        return costs.streaming(p.device, 4 * p.m * p.k) + product

    def plan(p: Matmul) -> Multiply:
        kernel = matmul().choose(in_16_bits(p))
        return activations.as_rounded(p, matmul().prepare(kernel, in_16_bits(p)))

    arithmetic = Arithmetic(rounds_x_first=True)
    return MatmulKernel("rounded_matmul", refusal, plan, arithmetic=arithmetic, estimate=microseconds)
