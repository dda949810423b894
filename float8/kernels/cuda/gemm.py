"""Launches gemm.cu: fp8 activations times an fp8 weight on Hopper's tensor cores."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from float8 import reference
from float8.kernels import scaled_mm
from float8.kernels.cuda import compiler, quantize
from float8.kernels.cuda.gemm_tiling import Tiling, choose_tiling
from float8.kernels.cuda.runtime import Launch, operand_maps, tensor_map
from float8.kernels.cuda.tiling import STEP, count_launched_blocks
from float8.kernels.entry import Entry, Multiply, Product, ProductEntry, fp8_cores_refusal, quantizing_first

_ARGUMENTS = struct.Struct("256s 256s 128s 3P 9i")
_LARGEST_SIZE = 2**30  # rows and columns are counted in 32 bits; offsets have 64
_FAST_ACCUMULATION_PAYS = 5 * 10**10  # multiplications
_BAND_ROWS = 2048  # the tiles that run together then cover about a square


def ring_refusal(p: Product) -> str | None:
    """Why neither of the kernels that ring.cuh feeds will take the product."""
    if reason := compiler.refusal(p.device):
        return reason
    if p.device.capability != 90:
        return f"needs sm90, and this GPU is sm{p.device.capability}"
    if p.dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 or float16, not {p.dtype}"
    if p.n % 8 or p.k % 16:
        return f"needs N to be a multiple of 8 and K of 16, not {p.n} and {p.k}"
    if p.weight_strides[1] != 1 or p.weight_strides[0] % 16 or p.weight_strides[0] < p.k or not p.weight_is_aligned:
        return "needs each row of the weight to be contiguous and to start on a 16-byte boundary"
    if p.has_block_scales and (p.block[1] % STEP or (p.block[0] % 128 and p.block[0] < p.n)):
        return f"needs blocks whose sides are multiples of 128, not {p.block[0]} x {p.block[1]}"
    return "takes at most 2^30 rows and columns" if max(p.sizes) > _LARGEST_SIZE else None


def refusal(p: Product) -> str | None:
    if reason := fp8_cores_refusal(p) or ring_refusal(p):
        return reason
    is_large = p.fast_accumulation and not p.has_block_scales and p.m * p.n * p.k >= _FAST_ACCUMULATION_PAYS
    if is_large and any(entry.refusal(p) is None for entry in scaled_mm.ENTRIES):
        return "always promotes its sums, and at this size fast accumulation is faster"
    return None


def variant(p: Product, tiling: Tiling) -> compiler.Variant:
    return compiler.variant(
        "gemm",
        DENSE=p.dtype,
        FP8=p.weight_dtype,
        TILE_M=tiling.rows,
        TILE_N=tiling.columns,
        SHARES_X=tiling.shares == "x",
        SHARES_WEIGHT=tiling.shares == "weight",
        SPLITS=tiling.splits,
        BLOCK_STEPS=p.block[1] // STEP if p.has_block_scales else 0,
        SHARED_BYTES=tiling.shared_bytes(p),
        RESIDENT=tiling.resident,
    )


def plan_product(p: Product, tiling: Tiling | None = None) -> Callable[..., Tensor]:
    """The product of activations that are already fp8."""
    tiling = tiling or choose_tiling(p)
    m, n, k, out_shape, weight_stride = p.m, p.n, p.k, p.out_shape, p.weight_strides[0]
    blocks = count_launched_blocks(p, tiling.count_clusters(p), tiling.cluster_size, tiling.splits, tiling.resident)
    launch = Launch(variant(p, tiling), p.device, _ARGUMENTS, blocks, tiling.threads, tiling.shared_bytes(p))

    x_rows, weight_rows = tiling.rows >> (tiling.shares == "x"), tiling.columns >> (tiling.shares == "weight")
    out_box = (16, 2 * (32 if tiling.columns % 64 else 64))
    sizes, band_height = p.sizes, _BAND_ROWS // tiling.cluster_shape[0]
    has_one_x_scale, dtype, device = p.activations == "static", p.dtype, p.device.handle.index

    def multiply(x: Tensor, x_scale: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(out_shape, dtype=dtype)
        launch(
            operand_maps(device, x.data_ptr(), m, k, k, x_rows),
            operand_maps(device, qdata.data_ptr(), n, k, weight_stride, weight_rows),
            tensor_map(device, out.data_ptr(), m, 2 * n, 2 * n, out_box),
            x_scale.data_ptr(),
            scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            *sizes,
            *((0, 0) if has_one_x_scale else x_scale.stride()),
            band_height,
        )
        return out

    return multiply


def plan(p: Product, tiling: Tiling | None = None) -> Multiply:
    width = min(p.block[1] or p.k, p.k)
    quantizer = quantize.quantize if quantize.holds_group(width, p.dtype) else reference.quantize
    return quantizing_first(plan_product(p, tiling), p, quantizer)


ENTRY: ProductEntry = Entry("cuda_gemm", refusal, plan)
