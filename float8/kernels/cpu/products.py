"""The CPU's products: decode.cpp for a few rows, and torch's own GEMM on dequantized tiles for more."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from float8 import reference
from float8.kernels.cpu import casts
from float8.kernels.cpu.compiler import AVX512
from float8.kernels.cpu.runtime import DENSE_CODES, FP8_CODES, Kernel
from float8.kernels.entry import Multiply, Product, bounded

MOST_ROWS = 32
MOST_ROWS_BESIDE_BF16_MATMUL = 8
TILE_BYTES = 8 * 2**20  # the threads wait for each other a few times per tile, which is slow on a busy machine
ACTIVATION_BYTES = 16 * 2**20
_WIDEST_STEP = 32
_DECODE = struct.Struct("5P 11q")


class Kernels(NamedTuple):
    decode: Kernel
    quantize: Kernel
    dequantize: Kernel
    stochastic_round: Kernel


def _multiplies_bf16() -> bool:
    return torch.cpu.get_capabilities().get("avx512_bf16", False) and torch.backends.mkldnn.is_available()


def _build_refusal(kernels: Kernels, kernel: Kernel, p: Product) -> str | None:
    needed = (kernel, kernels.quantize, kernels.dequantize) if p.must_quantize_activations else (kernel,)
    return next(filter(None, map(Kernel.build_refusal, needed)), None)


def _rounded(kernels: Kernels, x: Tensor, input_scale: Tensor | None, p: Product, dtype: torch.dtype) -> Tensor:
    """Rows of x with the values that fp8 would leave them."""
    quantize = functools.partial(casts.quantize, kernels.quantize)
    quantized = reference.quantize_activations(x, p.block, p.weight_dtype, input_scale, p.activation_cap, quantize)
    return casts.dequantize(kernels.dequantize, *quantized, dtype)


def decode_refusal(kernels: Kernels, p: Product) -> str | None:
    if reason := kernels.decode.refusal(p.device.handle, p.dtype):
        return reason
    has_faster_matmul = kernels.decode.instructions == AVX512 and p.dtype == torch.bfloat16 and _multiplies_bf16()
    most_rows = MOST_ROWS_BESIDE_BF16_MATMUL if has_faster_matmul else MOST_ROWS
    if p.m > most_rows:
        return f"takes at most {most_rows} rows, not {p.m}"
    if p.weight_strides[1] != 1:
        return "needs the weight's rows to be contiguous"
    if p.has_block_scales and p.block[1] % _WIDEST_STEP:
        return f"needs blocks to be a multiple of {_WIDEST_STEP} wide, not {p.block[1]}"
    return _build_refusal(kernels, kernels.decode, p)


def plan_decode(kernels: Kernels, p: Product) -> Multiply:
    kernel, pack, out_shape, rounds = kernels.decode, _DECODE.pack, p.out_shape, p.must_quantize_activations
    types = DENSE_CODES[torch.float32 if rounds else p.dtype], DENSE_CODES[p.dtype], FP8_CODES[p.weight_dtype]
    sizes = *p.scale_strides, *bounded(p.block, (p.n, p.k)), p.weight_strides[0], p.m, p.n, p.k, *types

    def multiply(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        out = x.new_empty(out_shape)
        if rounds:
            x = _rounded(kernels, x.view(p.m, p.k), input_scale, p, torch.float32)
        bias_address = 0 if bias is None else bias.data_ptr()
        kernel(pack(x.data_ptr(), qdata.data_ptr(), bias_address, out.data_ptr(), scale.data_ptr(), *sizes))
        return out

    return multiply


def matmul_refusal(kernels: Kernels, p: Product) -> str | None:
    if reason := kernels.dequantize.refusal(p.device.handle, p.dtype):
        return reason
    if 1 not in p.weight_strides:
        return "needs the weight's rows or columns to be contiguous"
    return _build_refusal(kernels, kernels.dequantize, p)


def bf16_matmul_refusal(kernels: Kernels, p: Product) -> str | None:
    if reason := kernels.dequantize.refusal(p.device.handle, p.dtype):
        return reason
    if p.dtype != torch.bfloat16:
        return f"takes bfloat16, not {p.dtype}"
    if not _multiplies_bf16():
        return "needs a processor that multiplies bfloat16: without one, float32 is faster and more accurate"
    return matmul_refusal(kernels, p)


def plan_matmul(kernels: Kernels, p: Product, dtype: torch.dtype = torch.float32) -> Multiply:
    """Multiplies in `dtype`. One buffer holds each tile of the weight's rows in turn."""
    tile_rows = min(p.n, max(64, TILE_BYTES // (p.k * dtype.itemsize) // 64 * 64))
    x_rows = max(1, ACTIVATION_BYTES // ((p.k + tile_rows) * dtype.itemsize))
    fill = functools.partial(casts.dequantize_into, kernels.dequantize)

    def transposed_tile(buffer: Tensor, qdata: Tensor, scale: Tensor, first_row: int) -> Tensor:
        rows = min(tile_rows, p.n - first_row)
        if p.weight_strides[1] == 1:
            return fill(buffer[: rows * p.k].view(rows, p.k), qdata, scale, p.block, first_row, 0).T
        return fill(buffer[: rows * p.k].view(p.k, rows), qdata.T, scale.T, p.block[::-1], 0, first_row)

    def multiply(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        out, buffer = x.new_empty(p.m, p.n), x.new_empty(tile_rows * p.k, dtype=dtype)
        bias = None if bias is None else bias.to(dtype)
        with torch._C._DisableAutocast():
            for first in range(0, p.m, x_rows):
                rows = x.view(p.m, p.k)[first : first + x_rows]
                rows = _rounded(kernels, rows, input_scale, p, dtype) if p.must_quantize_activations else rows.to(dtype)
                for start in range(0, p.n, tile_rows):
                    tile, columns = transposed_tile(buffer, qdata, scale, start), slice(start, start + tile_rows)
                    product = torch.mm(rows, tile) if bias is None else torch.addmm(bias[columns], rows, tile)
                    out[first : first + x_rows, columns] = product
        return out.view(p.out_shape)

    return multiply
