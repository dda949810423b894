"""Launches decode.cu: a few rows of 16-bit activations times an fp8 weight."""

import struct
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from float8.kernels.cuda import compiler
from float8.kernels.cuda.decode_tiling import CHUNK, Tiling, choose_tiling
from float8.kernels.cuda.runtime import Launch
from float8.kernels.entry import Entry, Multiply, Product, ProductEntry

MOST_ROWS = 128  # beyond this, dequantizing for the dense kernels is faster
_LARGEST_SIZE = 2**30  # rows and columns are counted in 32 bits; offsets have 64
_PRODUCT = "5P q 6i"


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


def variant(product: Product, tiling: Tiling, products: int = 1) -> compiler.Variant:
    return compiler.variant(
        "decode",
        DENSE=product.dtype,
        FP8=product.weight_dtype,
        BLOCK_CHUNKS=product.block[1] // CHUNK if product.has_block_scales else 0,
        ALIGNED=product.weight_is_aligned and product.k % 16 == 0 and product.weight_strides[0] % 16 == 0,
        ALL_OF_X=product.m <= 8 * tiling.x_tiles,
        PRODUCTS=products,
        STAGES=tiling.stages(product),
        SHARED_BYTES=compiler.shared_bytes_per_block(product.device, tiling.resident),
        **{name.upper(): value for name, value in tiling._asdict().items()},
    )


def _launch(products: Sequence[Product], tiling: Tiling) -> Launch:
    first, layout = products[0], struct.Struct(_PRODUCT * len(products))
    shape = sum(map(tiling.count_blocks, products)), 32 * tiling.warps
    shared_bytes = compiler.shared_bytes_per_block(first.device, tiling.resident)
    return Launch(variant(first, tiling, len(products)), first.device, layout, *shape, shared_bytes)


def plan(product: Product, tiling: Tiling | None = None) -> Multiply:
    launch = _launch([product], tiling or choose_tiling(product))
    sizes, out_shape = (product.weight_strides[0], *product.sizes), product.out_shape

    def multiply(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        out = x.new_empty(out_shape)
        bias_address = 0 if bias is None else bias.data_ptr()
        launch(x.data_ptr(), qdata.data_ptr(), scale.data_ptr(), bias_address, out.data_ptr(), *sizes)
        return out

    return multiply


def kind(product: Product) -> Hashable:
    """Products of one x that are of one kind can share a launch, and each still gives the bytes that it gives alone."""
    # Of a tiling, only the warps that split k change the order of a sum.
    k_warps = choose_tiling(product).k_warps
    return variant(product, Tiling(x_tiles=1, tiles=1, row_warps=1, k_warps=k_warps, resident=1))


def plan_together(products: Sequence[Product], tiling: Tiling | None = None) -> Callable[..., list[Tensor]]:
    """For products of one `kind`. The result takes x, and then each product's (qdata, scale, bias)."""
    stacked = products[0]._replace(n=sum(product.n for product in products))
    launch = _launch(products, tiling or choose_tiling(stacked, choose_tiling(products[0]).k_warps))
    sizes = [(product.weight_strides[0], *product.sizes) for product in products]

    def multiply(x: Tensor, *operands: tuple[Tensor, Tensor, Tensor | None]) -> list[Tensor]:
        outs, fields = [x.new_empty(product.out_shape) for product in products], []
        for (qdata, scale, bias), out, own_sizes in zip(operands, outs, sizes, strict=True):
            bias_address = 0 if bias is None else bias.data_ptr()
            fields += [x.data_ptr(), qdata.data_ptr(), scale.data_ptr(), bias_address, out.data_ptr(), *own_sizes]
        launch(*fields)
        return outs

    return multiply


ENTRY: ProductEntry = Entry("cuda_decode", refusal, plan)
