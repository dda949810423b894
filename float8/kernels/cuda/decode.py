"""Launches decode.cu: a few rows of 16-bit activations times an fp8 weight."""

import struct

import torch
from torch import Tensor

from float8.kernels.cuda import compiler
from float8.kernels.cuda.decode_tiling import CHUNK, Tiling, choose_tiling
from float8.kernels.cuda.runtime import Launch
from float8.kernels.entry import Entry, Multiply, Product, ProductEntry

MOST_ROWS = 128  # beyond this, dequantizing for the dense kernels is faster
_LARGEST_SIZE = 2**30  # rows and columns are counted in 32 bits; offsets have 64
_ARGUMENTS = struct.Struct("5P q 6i")


def refusal(product: Product) -> str | None:
    if reason := compiler.refusal(product.device):
        return reason
    if product.must_quantize_activations:
        return f"does not quantize activations, and the recipe's are {product.activations!r}"
    if product.m > MOST_ROWS:
        return f"takes at most {MOST_ROWS} rows, not {product.m}"
    if product.dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 or float16, not {product.dtype}"
    if product.weight_strides[1] != 1:
        return "needs the weight's rows to be contiguous"
    if product.has_block_scales and product.block[1] % CHUNK:
        return f"needs blocks to be a multiple of {CHUNK} wide, not {product.block[1]}"
    if max(product.n, product.k, *product.scale_strides) > _LARGEST_SIZE:
        return "takes at most 2^30 rows and columns"
    return None


def variant(product: Product, tiling: Tiling) -> compiler.Variant:
    return compiler.variant(
        "decode",
        DENSE=product.dtype,
        FP8=product.weight_dtype,
        BLOCK_CHUNKS=product.block[1] // CHUNK if product.has_block_scales else 0,
        ALIGNED=product.weight_is_aligned and product.k % 16 == 0 and product.weight_strides[0] % 16 == 0,
        STAGES=tiling.stages(product),
        SHARED_BYTES=compiler.shared_bytes_per_block(product.device, tiling.resident),
        **{name.upper(): value for name, value in tiling._asdict().items()},
    )


def plan(product: Product, tiling: Tiling | None = None) -> Multiply:
    tiling = tiling or choose_tiling(product)
    shape = tiling.count_blocks(product), 32 * tiling.warps
    shared_bytes = compiler.shared_bytes_per_block(product.device, tiling.resident)
    launch = Launch(variant(product, tiling), product.device, _ARGUMENTS, *shape, shared_bytes)
    sizes, out_shape = (product.weight_strides[0], *product.sizes), product.out_shape

    def multiply(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        out = x.new_empty(out_shape)
        bias_address = 0 if bias is None else bias.data_ptr()
        launch(x.data_ptr(), qdata.data_ptr(), scale.data_ptr(), bias_address, out.data_ptr(), *sizes)
        return out

    return multiply


ENTRY: ProductEntry = Entry("cuda_decode", refusal, plan)
