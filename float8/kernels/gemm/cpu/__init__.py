"""The CPU's products: decode.cpp for a few rows, and for more gemm.h, or torch's own GEMM on dequantized tiles."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8 import _torch, reference
from float8.kernels.casts import cpu as casts
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import Arithmetic, MatmulKernel, bounded
from float8.kernels.runtime.cpu.compiler import AVX512
from float8.kernels.runtime.cpu.loading import Function, dtype_codes, struct_of
from float8.quantized import Quantized
from float8.recipe import WHOLE

MOST_ROWS = 32
TILE_BYTES = 8 * 2**20  # the threads wait for each other a few times per tile, which is slow on a busy machine
ACTIVATION_BYTES = 16 * 2**20
_WIDEST_STEP = 32


class Functions(NamedTuple):
    decode: Function
    quantize: Function
    dequantize: Function
    stochastic_round: Function
    bf16_gemm: Function
    amx_gemm: Function


def _multiplies_bf16() -> bool:
    return torch.cpu.get_capabilities().get("avx512_bf16", False) and torch.backends.mkldnn.is_available()


def _build_refusal(functions: Functions, function: Function, p: Matmul) -> str | None:
    needed = (function, functions.quantize, functions.dequantize) if p.must_quantize_activations else (function,)
    return next(filter(None, map(Function.build_refusal, needed)), None)


def _quantized(functions: Functions, x: Tensor, input_scale: Tensor | None, p: Matmul) -> Quantized:
    quantize = functools.partial(casts.quantize, functions.quantize)
    return reference.quantize_activations(x, p.block, p.weight.dtype, input_scale, p.activation_cap, quantize)


def _rounded(functions: Functions, x: Tensor, input_scale: Tensor | None, p: Matmul, dtype: torch.dtype) -> Tensor:
    """Rows of x with the values that fp8 would leave them."""
    return casts.dequantize(functions.dequantize, *_quantized(functions, x, input_scale, p), dtype)


def decode_refusal(functions: Functions, p: Matmul) -> str | None:
    if reason := functions.decode.refusal(p.device.handle, p.dtype):
        return reason
    if p.m > MOST_ROWS:
        return f"takes at most {MOST_ROWS} rows, not {p.m}"
    if p.weight.strides[1] != 1:
        return "needs the weight's rows to be contiguous"
    if p.has_block_scales and p.block[1] % _WIDEST_STEP:
        return f"needs blocks to be a multiple of {_WIDEST_STEP} wide, not {p.block[1]}"
    return None


def plan_decode(functions: Functions, p: Matmul) -> Multiply:
    function, out_shape, rounds = functions.decode, p.out_shape, p.must_quantize_activations
    dtypes = {"x_type": torch.float32 if rounds else p.dtype, "dense": p.dtype, "fp8": p.weight.dtype}
    codes = {name: dtype_codes()[dtype] for name, dtype in dtypes.items()}
    pack = struct_of("decode.cpp").packer(row_stride=p.weight.strides[0], m=p.m, n=p.n, k=p.k, **codes)
    pack_grid = casts.grid_packer(p.weight.scale_strides, p.block, (p.n, p.k))

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), input_scale, *_ = operands
        out = x.new_empty(out_shape)
        if rounds:
            x = _rounded(functions, x.view(p.m, p.k), input_scale, p, torch.float32)
        bias_address, grid = 0 if bias is None else bias.data_ptr(), pack_grid(scales=scale.data_ptr())
        function(pack(x=x.data_ptr(), qdata=qdata.data_ptr(), bias=bias_address, out=out.data_ptr(), grid=grid))
        return [out]

    return multiply


def matmul_refusal(functions: Functions, p: Matmul) -> str | None:
    if reason := functions.dequantize.refusal(p.device.handle, p.dtype):
        return reason
    return None if 1 in p.weight.strides else "needs the weight's rows or columns to be contiguous"


def _bf16_refusal(functions: Functions, p: Matmul) -> str | None:
    return matmul_refusal(functions, p) or (None if p.dtype == torch.bfloat16 else f"takes bfloat16, not {p.dtype}")


def bf16_matmul_refusal(functions: Functions, p: Matmul) -> str | None:
    if reason := _bf16_refusal(functions, p):
        return reason
    if not _multiplies_bf16():
        return "needs a processor that multiplies bfloat16: without one, float32 is faster and more accurate"
    return None


def gemm_refusal(function: Function, functions: Functions, p: Matmul) -> str | None:
    if reason := _bf16_refusal(functions, p) or function.processor_refusal():
        return reason
    rows, columns = bounded(p.block, (p.n, p.k))
    side, extent, name = (columns, p.k, "wide") if p.weight.strides[1] == 1 else (rows, p.n, "high")
    if p.has_block_scales and side < extent and side % _WIDEST_STEP:
        return f"needs blocks to be a multiple of {_WIDEST_STEP} {name}, not {side}"
    return None


def plan_gemm(function: Function, functions: Functions, p: Matmul) -> Multiply:
    strides = dict(zip(("row_stride", "column_stride"), p.weight.strides, strict=True))
    pack = struct_of("gemm_operands.h").packer(m=p.m, n=p.n, k=p.k, fp8=dtype_codes()[p.weight.dtype], **strides)
    pack_grid = casts.grid_packer(p.weight.scale_strides, p.block, (p.n, p.k))
    out_shape, rounds = p.out_shape, p.must_quantize_activations

    def in_bfloat16(x: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """x once quantized, and each row's scale if that can wait for the sums."""
        if p.has_block_scales:
            return _rounded(functions, x, input_scale, p, p.dtype), None
        codes, scale, _ = _quantized(functions, x, input_scale, p)
        values = casts.dequantize(functions.dequantize, codes, scale.new_ones(1, 1), (WHOLE, WHOLE), p.dtype)
        return values, scale.expand(p.m, 1).contiguous()

    def multiply(operands: Operands) -> list[Tensor]:
        x, ((qdata, scale, _),), (bias,), input_scale, *_ = operands
        out = x.new_empty(out_shape)
        x, x_scales = in_bfloat16(x.view(p.m, p.k), input_scale) if rounds else (x, None)
        tensors = {"x": x, "x_scales": x_scales, "qdata": qdata, "bias": bias, "out": out}
        addresses = {name: 0 if tensor is None else tensor.data_ptr() for name, tensor in tensors.items()}
        function(pack(grid=pack_grid(scales=scale.data_ptr()), threads=torch.get_num_threads(), **addresses))
        return [out]

    return multiply


def plan_matmul(functions: Functions, p: Matmul, dtype: torch.dtype = torch.float32) -> Multiply:
    """Multiplies in `dtype`. One buffer holds each tile of the weight's rows in turn."""
    tile_rows = min(p.n, max(64, TILE_BYTES // (p.k * dtype.itemsize) // 64 * 64))
    x_rows = max(1, ACTIVATION_BYTES // ((p.k + tile_rows) * dtype.itemsize))
    fill = functools.partial(casts.dequantize_into, functions.dequantize)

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
                rows = x.view(p.m, p.k)[first : first + x_rows]
                rows = (
                    _rounded(functions, rows, input_scale, p, dtype) if p.must_quantize_activations else rows.to(dtype)
                )
                for start in range(0, p.n, tile_rows):
                    tile, columns = transposed_tile(buffer, qdata, scale, start), slice(start, start + tile_rows)
                    product = torch.mm(rows, tile) if bias is None else torch.addmm(bias[columns], rows, tile)
                    out.view(p.m, p.n)[first : first + x_rows, columns] = product
        return [out]

    return multiply


def kernels(functions: Functions) -> list[MatmulKernel]:
    """The estimates are for two cores with AVX-512. Only where they cross matters, and more cores do not move that."""

    def kernel(job: str, refusal: Callable, plan: Callable, function: Function, **declared: Any) -> MatmulKernel:
        refusal, plan = functools.partial(refusal, functions), functools.partial(plan, functions)
        trial = functools.partial(_build_refusal, functions, function)
        return MatmulKernel(f"cpu_{function.instructions.name}_{job}", refusal, plan, trial=trial, **declared)

    decode = kernel(
        "decode", decode_refusal, plan_decode, functions.decode, microseconds=lambda p: p.m * p.n * p.k / 1e5
    )
    matmul = kernel("matmul", matmul_refusal, plan_matmul, functions.dequantize)
    bf16_matmul = kernel(
        "bf16_matmul",
        bf16_matmul_refusal,
        functools.partial(plan_matmul, dtype=torch.bfloat16),
        functions.dequantize,
        arithmetic=Arithmetic(rounds_operands=True, may_round_before_bias=True),
        microseconds=lambda p: (6.5 + p.m / 4) * p.n * p.k / 1e5,
    )
    if functions.decode.instructions != AVX512:
        return [decode, matmul]

    def gemm(function: Function, widening: float, per_row: float) -> MatmulKernel:
        return kernel(
            function.name,
            functools.partial(gemm_refusal, function),
            functools.partial(plan_gemm, function),
            function,
            arithmetic=Arithmetic(rounds_blocks=True),
            microseconds=lambda p: (widening + per_row * p.m) * p.n * p.k / 1e5,
        )

    amx_gemm = gemm(functions.amx_gemm, widening=4, per_row=1 / 16)
    bf16_gemm = gemm(functions.bf16_gemm, widening=6.25, per_row=1 / 4)
    return [decode, amx_gemm, bf16_gemm, bf16_matmul, matmul]
