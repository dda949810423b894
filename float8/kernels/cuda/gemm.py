"""Launches gemm.cu: fp8 activations times an fp8 weight on Hopper's tensor cores."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from float8 import reference
from float8.kernels import scaled_mm
from float8.kernels.cuda import compiler, quantize
from float8.kernels.cuda.gemm_tiling import STEP, Tiling, choose_tiling
from float8.kernels.cuda.runtime import Launch, tensor_map
from float8.kernels.entry import Entry, Multiply, Product, ProductEntry, aligned, fp8_cores_refusal

_ARGUMENTS = struct.Struct("256s 256s 128s 4P 10i")
_LARGEST_SIZE = 2**30  # rows and columns are counted in 32 bits; offsets have 64
_FAST_ACCUMULATION_PAYS = 10**11  # multiplications
_BAND_ROWS = 2048  # the tiles that run together then cover about a square


def refusal(p: Product) -> str | None:
    if reason := fp8_cores_refusal(p):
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
    if max(p.m, p.n, p.k, *p.scale_strides) > _LARGEST_SIZE:
        return "takes at most 2^30 rows and columns"
    is_large = p.fast_accumulation and not p.has_block_scales and p.m * p.n * p.k >= _FAST_ACCUMULATION_PAYS
    if is_large and any(entry.refusal(p) is None for entry in scaled_mm.ENTRIES):
        return "always promotes its sums, and at this size fast accumulation is faster"
    return compiler.refusal(p.device)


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
        SHARED_BYTES=compiler.shared_bytes_per_block(p.device, tiling.resident),
        RESIDENT=tiling.resident,
    )


def _operand(device: int, address: int, rows: int, k: int, stride: int, box_rows: int) -> bytes:
    """The Operand of gemm.cuh."""
    whole = tensor_map(device, address, rows, k, stride, (box_rows, STEP))
    return whole + tensor_map(device, address, rows, k, stride, (rows % box_rows or box_rows, STEP))


def plan_product(p: Product, tiling: Tiling | None = None, weight_is_final: bool = True) -> Callable[..., Tensor]:
    """The product of activations that are already fp8. `weight_is_final` is as in gemm.cuh."""
    tiling = tiling or choose_tiling(p)
    m, n, k, out_shape, weight_stride = p.m, p.n, p.k, p.out_shape, p.weight_strides[0]
    clusters = tiling.count_clusters(p)
    if tiling.splits == 1:
        clusters = min(clusters, p.device.multiprocessors * tiling.resident // tiling.cluster_size)
    blocks = clusters * tiling.cluster_size
    shared_bytes = compiler.shared_bytes_per_block(p.device, tiling.resident)
    launch = Launch(variant(p, tiling), p.device, _ARGUMENTS, blocks, tiling.threads, shared_bytes)

    x_rows, weight_rows = tiling.rows >> (tiling.shares == "x"), tiling.columns >> (tiling.shares == "weight")
    out_box = (16, 2 * (32 if tiling.columns % 64 else 64))
    sizes = (m, n, k, min(p.block[0] or n, n), *p.scale_strides)
    band_height = _BAND_ROWS // tiling.cluster_shape[0]
    has_one_x_scale, dtype, device = p.activations == "static", p.dtype, p.device.handle.index

    def multiply(x: Tensor, x_scale: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(out_shape, dtype=dtype)
        launch(
            _operand(device, x.data_ptr(), m, k, k, x_rows),
            _operand(device, qdata.data_ptr(), n, k, weight_stride, weight_rows),
            tensor_map(device, out.data_ptr(), m, 2 * n, 2 * n, out_box),
            x_scale.data_ptr(),
            scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            *sizes,
            *((0, 0) if has_one_x_scale else x_scale.stride()),
            band_height,
            weight_is_final,
        )
        return out

    return multiply


def plan(p: Product, tiling: Tiling | None = None) -> Multiply:
    product = plan_product(p, tiling)
    width = min(p.block[1] or p.k, p.k)
    quantizer = quantize.quantize if quantize.holds_group(width, p.dtype) else reference.quantize

    def multiply(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        bias = None if bias is None else aligned(bias)
        x, x_scale, _ = reference.quantize_activations(
            x.view(p.m, p.k), p.block, p.weight_dtype, input_scale, p.activation_cap, quantizer
        )
        return product(x, x_scale, qdata, scale, bias)

    return multiply


ENTRY: ProductEntry = Entry("cuda_gemm", refusal, plan)
