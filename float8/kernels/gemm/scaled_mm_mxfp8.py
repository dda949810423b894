"""MXFP8 through torch's product on Blackwell's tensor cores, which take only powers of two as scales.

A weight's scales may be any numbers, and the host cannot see them without waiting. So the GPU marks the weight rows
that have others, and a last launch multiplies their tiles again. For true MXFP8 that launch ends at once.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from float8._compat import _torch
from float8.kernels import costs
from float8.kernels.gemm import activations, mxfp8, scaled_mm
from float8.kernels.gemm.cuda import mma_gemm, mxfp8_operands
from float8.kernels.gemm.kernel import MatmulKernel, library_work
from float8.kernels.gemm.mxfp8 import E4M3, E8M0, MX, Conversion
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import Arithmetic, aligned, torch_kernel
from float8.kernels.registry import Operation
from float8.kernels.runtime.cuda import compiler
from float8.kernels.specs import TensorSpec
from float8.recipe import Quantized

CONVERT = Operation(
    "mxfp8_operands",
    [mxfp8_operands.KERNEL, torch_kernel("reference_mxfp8_operands", mxfp8.convert)],
    f"{__package__}.contract.mxfp8_operands",
)
_REDOING_TILING = mma_gemm.TILINGS[True][0]  # The largest has the fewest blocks to start and end.


def _refusal(p: Matmul) -> str | None:
    if p.device.capability < 100:
        return "needs block-scaled tensor cores (sm100 or newer)"
    if p.block != MX or p.k % MX[1] or p.weight.dtype != E4M3 or p.dtype.itemsize != 2:
        return "needs e4m3 in whole groups of 32, and 16-bit activations"
    if p.activations != "auto":
        return f"gives activations powers of two as scales, and the recipe's are {p.activations!r}"
    if p.activation_cap < math.inf:
        return "does not clip activations to the recipe's cap"
    if reason := activations.objection_to_fp8(p) or scaled_mm.common_refusal(p):
        return reason
    return compiler.refusal(p.device) or mma_gemm.layout_refusal(p)


def _microseconds(p: Matmul) -> float:
    # Neither small launch can start early beside the library's kernel.
    beside = costs.streaming(p.device, 3 * p.m * p.k + p.n * p.k / 6, launches=2 * costs.UNOVERLAPPED)
    return beside + costs.microseconds(library_work(p, p.device.rates.fp8_library, value_bytes=1), p.device)


def _plan(p: Matmul) -> Multiply:
    rows = TensorSpec((p.m, p.k), (p.k, 1), p.dtype, p.device)
    grid = TensorSpec((p.n, p.k // MX[1]), p.weight.scale_strides, torch.float32, p.device)
    convert = CONVERT.plan(Conversion(rows, grid))
    redo = mma_gemm.plan(replace(p, activations="dynamic", x_is_fp8=True), _REDOING_TILING, only_marked=True)

    def multiply(operands: Operands) -> list[Tensor]:
        x, (weight,), (bias,), *_ = operands
        codes, x_scale, x_exponents, exponents, marks = convert(Conversion(x.view(p.m, p.k), weight.scale))
        scales, bias = (x_exponents.view(E8M0), exponents.view(E8M0)), None if bias is None else aligned(bias)
        out = _torch.scaled_mm(codes, weight.qdata.T, *scales, bias, out_dtype=p.dtype)
        redo(operands._replace(x=Quantized(codes, x_scale, MX)), out, marks)
        return [out.view(p.out_shape).data]  # no longer a view

    return multiply


KERNEL = MatmulKernel(
    "scaled_mm_mxfp8",
    _refusal,
    _plan,
    arithmetic=Arithmetic(may_round_before_bias=True, is_mxfp8=True),
    proves_itself="always",
    estimate=_microseconds,
)
