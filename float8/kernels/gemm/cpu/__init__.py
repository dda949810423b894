"""The CPU's products: decode.cpp for a few rows, and for more gemm.h, or torch's own GEMM on dequantized tiles."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8._compat import _torch
from float8.kernels import casts
from float8.kernels.casts.cpu import Function, dequantize_into
from float8.kernels.gemm import activations
from float8.kernels.gemm.kernel import MatmulKernel
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import Arithmetic, bounded
from float8.kernels.runtime.cpu.compiler import AVX2, AVX512, PORTABLE, InstructionSet
from float8.kernels.runtime.cpu.loading import Library, dtype_codes, grid_packer, struct_of
from float8.recipe import WHOLE

MOST_ROWS = 32
TILE_BYTES = 8 * 2**20  # the threads wait for each other a few times per tile, which is slow on a busy machine
ACTIVATION_BYTES = 16 * 2**20
_WIDEST_STEP = 32


def _decode_refusal(p: Matmul) -> str | None:
    if p.m > MOST_ROWS:
        return f"takes at most {MOST_ROWS} rows, not {p.m}"
    if p.weight.strides[1] != 1:
        return "needs the weight's rows to be contiguous"
    if p.has_block_scales and p.block[1] % _WIDEST_STEP:
        return f"needs blocks to be a multiple of {_WIDEST_STEP} wide, not {p.block[1]}"
    return None


def _plan_decode(p: Matmul, function: Function) -> Multiply:
    out_shape, rounds = p.out_shape, p.must_quantize_activations
    dtypes = {"x_type": torch.float32 if rounds else p.dtype, "dense": p.dtype, "fp8": p.weight.dtype}
    codes = {name: dtype_codes()[dtype] for name, dtype in dtypes.items()}
    pack = struct_of("decode.cpp").packer(row_stride=p.weight.strides[0], m=p.m, n=p.n, k=p.k, **codes)
    pack_grid = grid_packer(p.weight.scale_strides, p.block, (p.n, p.k))

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), input_scale, *_ = operands
        out = x.new_empty(out_shape)
        if rounds:
            x = activations.rounded(p, x, input_scale, torch.float32)
        bias_address, grid = 0 if bias is None else bias.data_ptr(), pack_grid(scales=scale.data_ptr())
        function(pack(x=x.data_ptr(), qdata=qdata.data_ptr(), bias=bias_address, out=out.data_ptr(), grid=grid))
        return [out]

    return multiply


def _matmul_refusal(p: Matmul) -> str | None:
    return None if 1 in p.weight.strides else "needs the weight's rows or columns to be contiguous"


def _bf16_refusal(p: Matmul) -> str | None:
    return _matmul_refusal(p) or (None if p.dtype == torch.bfloat16 else f"takes bfloat16, not {p.dtype}")


def _bf16_matmul_refusal(p: Matmul) -> str | None:
    if not (torch.cpu.get_capabilities().get("avx512_bf16") and torch.backends.mkldnn.is_available()):
        return "needs a processor that multiplies bfloat16: without one, float32 is faster and more accurate"
    return _bf16_refusal(p)


def _gemm_refusal(p: Matmul) -> str | None:
    rows, columns = bounded(p.block, (p.n, p.k))
    side, extent, name = (columns, p.k, "wide") if p.weight.strides[1] == 1 else (rows, p.n, "high")
    if p.has_block_scales and side < extent and side % _WIDEST_STEP:
        return f"needs blocks to be a multiple of {_WIDEST_STEP} {name}, not {side}"
    return _bf16_refusal(p)


def _plan_gemm(p: Matmul, function: Function) -> Multiply:
    strides = dict(zip(("row_stride", "column_stride"), p.weight.strides, strict=True))
    pack = struct_of("gemm_operands.h").packer(m=p.m, n=p.n, k=p.k, fp8=dtype_codes()[p.weight.dtype], **strides)
    pack_grid = grid_packer(p.weight.scale_strides, p.block, (p.n, p.k))
    out_shape, rounds = p.out_shape, p.must_quantize_activations

    def in_bfloat16(x: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Gives x once quantized, and each row's scale if that can wait for the sums."""
        if p.has_block_scales:
            return activations.rounded(p, x, input_scale, p.dtype), None
        codes, scale, _ = activations.quantized(p, x, input_scale)
        values = casts.dequantize(codes, scale.new_ones(1, 1), (WHOLE, WHOLE), p.dtype)
        return values, scale.expand(p.m, 1).contiguous()

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), input_scale, *_ = operands
        out = x.new_empty(out_shape)
        x, x_scales = in_bfloat16(x, input_scale) if rounds else (x, None)
        tensors = {"x": x, "x_scales": x_scales, "qdata": qdata, "bias": bias, "out": out}
        addresses = {name: 0 if tensor is None else tensor.data_ptr() for name, tensor in tensors.items()}
        function(pack(grid=pack_grid(scales=scale.data_ptr()), threads=torch.get_num_threads(), **addresses))
        return [out]

    return multiply


def plan_matmul(p: Matmul, dequantize: Function, dtype: torch.dtype = torch.float32) -> Multiply:
    """Multiplies in `dtype`. One buffer holds each tile of the weight's rows in turn."""
    tile_rows = min(p.n, max(64, TILE_BYTES // (p.k * dtype.itemsize) // 64 * 64))
    x_rows = max(1, ACTIVATION_BYTES // ((p.k + tile_rows) * dtype.itemsize))
    fill = functools.partial(dequantize_into, dequantize)

    def transposed_tile(buffer: Tensor, qdata: Tensor, scale: Tensor, first_row: int) -> Tensor:
        rows = min(tile_rows, p.n - first_row)
        if p.weight.strides[1] == 1:
            return fill(buffer[: rows * p.k].view(rows, p.k), qdata, scale, p.block, (first_row, 0)).T
        return fill(buffer[: rows * p.k].view(p.k, rows), qdata.T, scale.T, p.block[::-1], (0, first_row))

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), input_scale, *_ = operands
        out, buffer = x.new_empty(p.out_shape), x.new_empty(tile_rows * p.k, dtype=dtype)
        bias = None if bias is None else bias.to(dtype)
        with _torch.DisableAutocast():
            for first in range(0, p.m, x_rows):
                rows = activations.rounded(p, x.view(p.m, p.k)[first : first + x_rows], input_scale, dtype).to(dtype)
                for start in range(0, p.n, tile_rows):
                    tile, columns = transposed_tile(buffer, qdata, scale, start), slice(start, start + tile_rows)
                    product = torch.mm(rows, tile) if bias is None else torch.addmm(bias[columns], rows, tile)
                    out.view(p.m, p.n)[first : first + x_rows, columns] = product
        return [out]

    return multiply


def _kernel(name: str, library: Library, refusal: Callable, plan: Callable, **declared: Any) -> MatmulKernel:
    return MatmulKernel(
        f"cpu_{library.instructions.name}_{name}",
        lambda p: library.refusal(p.device, p.dtype) or refusal(p),
        lambda p: plan(p, library.load(p.device)),
        trial=lambda p: library.build_refusal(p.device),
        **declared,
    )


def _estimate(widening: float, each_row: float) -> Callable[[Matmul], float]:
    """Estimates a time in units of one row of decode.cpp on two cores. Only where estimates cross matters."""
    return lambda p: (widening + each_row * p.m) * p.n * p.k / 1e5


def decode_kernel(instructions: InstructionSet) -> MatmulKernel:
    return _kernel("decode", Library("decode", instructions), _decode_refusal, _plan_decode, estimate=_estimate(0, 1))


def matmul_kernel(instructions: InstructionSet) -> MatmulKernel:
    return _kernel("matmul", Library("dequantize", instructions), _matmul_refusal, plan_matmul)


def _gemm_kernel(name: str, estimate: Callable[[Matmul], float]) -> MatmulKernel:
    arithmetic = Arithmetic(rounds_blocks=True)
    return _kernel(name, Library(name, AVX512), _gemm_refusal, _plan_gemm, arithmetic=arithmetic, estimate=estimate)


KERNELS = [
    decode_kernel(AVX512),
    _gemm_kernel("amx_gemm", _estimate(widening=4, each_row=1 / 16)),
    _gemm_kernel("bf16_gemm", _estimate(widening=6.25, each_row=1 / 4)),
    _kernel(
        "bf16_matmul",
        Library("dequantize", AVX512),
        _bf16_matmul_refusal,
        functools.partial(plan_matmul, dtype=torch.bfloat16),
        arithmetic=Arithmetic(rounds_operands=True, may_round_before_bias=True),
        estimate=_estimate(widening=6.5, each_row=1 / 4),
    ),
    matmul_kernel(AVX512),
    *(kernel(instructions) for instructions in (AVX2, PORTABLE) for kernel in (decode_kernel, matmul_kernel)),
]
