"""Launches mixed_gemm.cu: 16-bit activations times an fp8 weight on Hopper's tensor cores."""

import struct

import torch
from torch import Tensor

from float8.kernels.cuda import compiler, gemm, gemm_tiling
from float8.kernels.cuda.mixed_gemm_tiling import Tiling, choose_tiling, microseconds
from float8.kernels.cuda.runtime import Launch, operand_maps
from float8.kernels.cuda.tiling import STEP, count_launched_blocks
from float8.kernels.entry import FEW_ROWS, MANY_ROWS, Entry, Multiply, Product, ProductEntry, fp8_cores_refusal

MOST_ROWS = 2048  # beyond this, dequantizing for the dense kernels is faster
_ARGUMENTS = struct.Struct("256s 256s 3P 6i")


def _decoding_pays(p: Product) -> bool:
    """decode.cu starts sooner, but past one tile of x it reads a large weight more slowly."""
    decoded = 1.2 + 2.7e-7 * p.n * p.k + 1.5e-4 * p.k  # microseconds for 16 rows on an H200
    return p.m <= 8 or (p.m <= FEW_ROWS and decoded < microseconds(p, choose_tiling(p)))


def _quantizing_pays(p: Product) -> bool:
    if fp8_cores_refusal(p):
        return False
    quantized = gemm_tiling.microseconds(p, gemm_tiling.choose_tiling(p))
    return p.m >= MANY_ROWS or quantized < microseconds(p, choose_tiling(p))


def refusal(p: Product) -> str | None:
    if reason := gemm.ring_refusal(p):
        return reason
    if p.must_quantize_activations:
        return f"does not quantize activations, and the recipe's are {p.activations!r}"
    if p.weight_dtype == torch.float8_e4m3fnuz:
        return "NVIDIA's tensor cores do not read e4m3fnuz"
    if p.m > MOST_ROWS:
        return f"takes at most {MOST_ROWS} rows, not {p.m}"
    if _decoding_pays(p):
        return "cuda_decode is faster for so few rows"
    return "does not quantize activations, and at this size that pays" if _quantizing_pays(p) else None


def variant(p: Product, tiling: Tiling) -> compiler.Variant:
    return compiler.variant(
        "mixed_gemm",
        DENSE=p.dtype,
        FP8=p.weight_dtype,
        BLOCK_STEPS=p.block[1] // STEP if p.has_block_scales else 0,
        SHARED_BYTES=compiler.shared_bytes_per_block(p.device, tiling.resident),
        **{name.upper(): value for name, value in tiling._asdict().items()},
    )


def plan(p: Product, tiling: Tiling | None = None) -> Multiply:
    tiling = tiling or choose_tiling(p)
    blocks = count_launched_blocks(p, tiling.count_tiles(p), tiling.splits, tiling.splits, tiling.resident)
    shared_bytes = compiler.shared_bytes_per_block(p.device, tiling.resident)
    launch = Launch(variant(p, tiling), p.device, _ARGUMENTS, blocks, 128 * tiling.consumers + 32, shared_bytes)
    x_layout, weight_layout = (p.m, 2 * p.k, 2 * p.k, tiling.x_rows), (p.n, p.k, p.weight_strides[0], tiling.rows)
    sizes, out_shape, device = p.sizes, p.out_shape, p.device.handle.index

    def multiply(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        out = x.new_empty(out_shape)
        launch(
            operand_maps(device, x.data_ptr(), *x_layout),
            operand_maps(device, qdata.data_ptr(), *weight_layout),
            scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            *sizes,
        )
        return out

    return multiply


ENTRY: ProductEntry = Entry("cuda_mixed_gemm", refusal, plan)
