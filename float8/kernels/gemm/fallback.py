"""The products that need no fp8 arithmetic: they dequantize the weight a piece at a time."""

import math

import torch
from torch import Tensor

from float8 import reference
from float8.kernels import casts, costs
from float8.kernels.gemm import activations
from float8.kernels.gemm.kernel import MatmulKernel, library_work
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import NO_ESTIMATE, Arithmetic, never_refuses
from float8.recipe import WHOLE, count_blocks

SCRATCH_BYTES = 32 * 2**20
_SMALL_RESULT = 2**21
_WIDENING_CAPABILITIES = {torch.float16: 70, torch.bfloat16: 80}  # from which `torch.mm` has float32 results


def _dequantized_refusal(p: Matmul) -> str | None:
    if p.device.handle.type == "cpu":
        return "needs an accelerator: on a CPU, float32 is as fast and more accurate"
    if p.block[0] > _rows_per_piece(p) and count_blocks(p.n, p.block[0]) > 1:
        return "a row of blocks does not fit its scratch memory"
    return None


def _dequantized_microseconds(p: Matmul) -> float:
    if not p.device.capability:
        return NO_ESTIMATE
    pieces, size = count_blocks(p.n, _rows_per_piece(p)), p.dtype.itemsize
    dequantizing = costs.streaming(p.device, (1 + size) * p.n * p.k, launches=2 * costs.UNOVERLAPPED * pieces)
    rounding_x = costs.streaming(p.device, 2 * size * p.m * p.k) if p.must_quantize_activations else 0
    rate = p.device.rates.library if size == 2 else 64  # wider dtypes have no tensor cores
    return dequantizing + rounding_x + costs.microseconds(library_work(p, rate, value_bytes=size), p.device)


def _rows_per_piece(p: Matmul) -> int:
    return max(1, SCRATCH_BYTES // (p.k * p.dtype.itemsize))


def _plan_dequantized(p: Matmul) -> Multiply:
    """Rounds pieces of the weight to x's dtype, so that the device's 16-bit matrix units can multiply them."""
    block_rows = p.block[0] if count_blocks(p.n, p.block[0]) > 1 else WHOLE
    # Whole blocks, and where there is room a multiple of 128, which keeps every piece of the result aligned.
    step, unit = _rows_per_piece(p), block_rows or 1
    step -= step % (128 if 128 % unit == 0 and step >= 128 else unit)
    # cuBLAS splits K for a small result, and by default adds the parts in the result's dtype.
    can_widen = p.device.capability >= _WIDENING_CAPABILITIES.get(p.dtype, math.inf)
    wants_float32 = can_widen and p.m * min(step, p.n) <= _SMALL_RESULT

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), input_scale, *_ = operands
        x = activations.rounded(p, x.view(p.m, p.k), input_scale, p.dtype)
        result = x.new_empty(p.out_shape)
        out = result.view(p.m, p.n)
        # This flag asks for sums in float16, and torch then refuses a float32 result.
        in_float32 = wants_float32 and not (
            p.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        )
        for start in range(0, p.n, step):
            rows = slice(start, start + step)
            scales = scale[start // block_rows : (start + step) // block_rows] if block_rows else scale
            weight = casts.dequantize(qdata[rows], scales, (block_rows, p.block[1]), p.dtype)
            if in_float32:
                sums = torch.mm(x, weight.T, out_dtype=torch.float32)
                out[:, rows] = sums if bias is None else sums.add_(bias[rows])
            elif bias is None:
                torch.mm(x, weight.T, out=out[:, rows])
            else:
                torch.addmm(bias[rows], x, weight.T, out=out[:, rows])
            del weight  # before the next piece is made
        return [result]

    return multiply


def _plan_reference(p: Matmul) -> Multiply:
    wide = torch.promote_types(p.dtype, torch.float32)
    step = max(1, SCRATCH_BYTES // (max(p.n + p.k, 1) * wide.itemsize))

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), input_scale, *_ = operands
        x, out = x.view(p.m, p.k), x.new_empty(p.out_shape)
        for start in range(0, p.m, step):
            rows = activations.rounded(p, x[start : start + step], input_scale, wide)
            out.view(p.m, p.n)[start : start + step] = reference.linear(rows, qdata, scale, p.block, bias)
        return [out]

    return multiply


DEQUANTIZED = MatmulKernel(
    "dequantize_matmul",
    _dequantized_refusal,
    _plan_dequantized,
    arithmetic=Arithmetic(rounds_operands=True, may_round_before_bias=True),
    estimate=_dequantized_microseconds,
)
REFERENCE = MatmulKernel("reference", never_refuses, _plan_reference)
