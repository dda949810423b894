"""MXFP8, whose scales are powers of two for groups of 32, and torch's product for it on Blackwell's tensor cores."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from float8 import reference
from float8._compat import _torch
from float8.kernels import costs
from float8.kernels.gemm import activations, fallback, scaled_mm
from float8.kernels.gemm.kernel import MatmulKernel, library_work
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import Arithmetic, aligned
from float8.kernels.runtime.device import is_capturing
from float8.recipe import Block

MX: Block = (1, 32)
_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_WAITING_MICROSECONDS = 100  # for the host, which then has a dozen operators to launch


def exponents(scale: Tensor) -> Tensor:
    """Returns the bytes of e8m0, from float32 powers of two."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def are_powers_of_two(scale: Tensor) -> bool:
    return torch.equal(exponents(scale).view(_E8M0).float(), scale)


def swizzled(grid: Tensor) -> Tensor:
    """Orders exponents as the tensor cores want them: in tiles of 128 x 4, each stored as 32 x 4 x 4."""
    padded = F.pad(grid, (0, -grid.shape[1] % 4, 0, -grid.shape[0] % 128))
    return padded.reshape(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).reshape(padded.shape)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales for a matrix. Scales are rounded up, so that no value saturates."""
    groups = x.unflatten(1, (-1, MX[1]))
    amax = torch.linalg.vector_norm(groups, torch.inf, dim=2).float()
    bits = reference.scale_for(amax, _E4M3).view(torch.int32).clamp(max=0x7F800000)
    scale = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)  # NaN becomes inf, whose exponent is e8m0's NaN
    return (groups / scale[..., None]).to(_E4M3).flatten(1), scale


def _refusal(p: Matmul) -> str | None:
    if p.device.capability < 100:
        return "needs block-scaled tensor cores (sm100 or newer)"
    if p.block != MX or p.k % MX[1] or p.weight.dtype != _E4M3 or p.dtype.itemsize != 2:
        return "needs e4m3 in whole groups of 32, and 16-bit activations"
    if p.activations != "auto":
        return f"gives activations powers of two as scales, and the recipe's are {p.activations!r}"
    return activations.objection_to_fp8(p) or scaled_mm.common_refusal(p)


def _microseconds(p: Matmul) -> float:
    converting = costs.streaming(p.device, 13 * p.m * p.k + p.n * p.k)
    multiplying = costs.microseconds(library_work(p, p.device.rates.fp8_library, value_bytes=1), p.device)
    return _WAITING_MICROSECONDS + converting + multiplying


def _plan(p: Matmul) -> Multiply:
    with_other_scales = fallback.DEQUANTIZED.plan(replace(p, activations="none"))

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), *_ = operands
        # Only their values tell, and any write may have changed them. A CUDA graph cannot wait for the answer.
        if is_capturing(x.device) or not are_powers_of_two(scale):
            return with_other_scales(operands)
        codes, x_scale = quantize(x.view(p.m, p.k))
        left, right = (swizzled(exponents(each)).view(_E8M0) for each in (x_scale, scale))
        out = _torch.scaled_mm(codes, qdata.T, left, right, None if bias is None else aligned(bias), out_dtype=p.dtype)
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
