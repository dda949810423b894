"""Launches decode.cu: a few rows of 16-bit activations times an fp8 weight."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from float8.kernels.cuda import compiler
from float8.kernels.cuda.runtime import Launch
from float8.kernels.entry import Entry, Multiply, Product, ProductEntry
from float8.recipe import count_blocks

MOST_ROWS = 16
_CHUNK = 64
_LARGEST_SIZE = 2**30  # rows and columns are counted in 32 bits; offsets have 64
_ARGUMENTS = struct.Struct("5P q 7i")


class Tiling(NamedTuple):
    x_tiles: int
    tiles: int
    warps: int
    depth: int
    chunks: int
    min_blocks: int = 1
    early: int = 0
    prefetch: int = 0
    prefetch_blocks: int = 0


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
    if product.has_block_scales and product.block[1] % _CHUNK:
        return f"needs blocks to be a multiple of {_CHUNK} wide, not {product.block[1]}"
    if max(product.n, product.k, *product.scale_strides) > _LARGEST_SIZE:
        return "takes at most 2^30 rows and columns"
    return None


def choose_tiling(product: Product) -> Tiling:
    return Tiling(count_blocks(product.m, 8), 1, 8, 2, 1)


def variant(product: Product, tiling: Tiling) -> compiler.Variant:
    return compiler.variant(
        "decode",
        DENSE=product.dtype,
        FP8=product.weight_dtype,
        BLOCK_SCALES=product.has_block_scales,
        ALIGNED=product.weight_is_aligned and product.k % 16 == 0 and product.weight_strides[0] % 16 == 0,
        **{name.upper(): value for name, value in tiling._asdict().items()},
    )


def plan(product: Product, tiling: Tiling | None = None) -> Multiply:
    tiling = tiling or choose_tiling(product)
    blocks = count_blocks(product.n, 16 * tiling.tiles) * count_blocks(product.m, 8 * tiling.x_tiles)
    shared_bytes = 4 * tiling.warps * 8 * tiling.x_tiles * (16 * tiling.tiles + 4)
    launch = Launch(variant(product, tiling), product.device, _ARGUMENTS, blocks, 32 * tiling.warps, shared_bytes)
    m, n, k, out_shape = product.m, product.n, product.k, product.out_shape
    block = (min(product.block[0] or n, n), min(product.block[1] or k, k))
    sizes = (product.weight_strides[0], m, n, k, *block, *product.scale_strides)

    def multiply(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        out = x.new_empty(out_shape)
        bias_address = 0 if bias is None else bias.data_ptr()
        launch(x.data_ptr(), qdata.data_ptr(), scale.data_ptr(), bias_address, out.data_ptr(), *sizes)
        return out

    return multiply


ENTRY: ProductEntry = Entry("cuda_decode", refusal, plan)
