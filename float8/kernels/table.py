"""The ordered choice of kernel for a product. The first entry that does not refuse it runs."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from float8.kernels import cpu, fallback, scaled_mm
from float8.kernels.cuda import decode, gemm, mixed_gemm
from float8.kernels.entry import Multiply, Product, ProductEntry, describe
from float8.recipe import ACTIVATION_MODES, DENSE_DTYPES, format_of, grid_shape

PRODUCTS: list[ProductEntry] = [
    mixed_gemm.ENTRY,
    gemm.ENTRY,
    *scaled_mm.ENTRIES,
    decode.ENTRY,
    *cpu.PRODUCTS,
    fallback.DEQUANTIZED,
    fallback.REFERENCE,
]


def signature(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> tuple:
    """All that the choice and the checks depend on. This runs on every call, so it only reads attributes."""
    return (
        (x.shape, x.dtype, x.device),
        (qdata.shape, qdata.dtype, qdata.device),
        (scale.shape, scale.dtype, scale.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        None if input_scale is None else (input_scale.shape, input_scale.dtype, input_scale.device),
        (qdata.stride(), scale.stride(), qdata.data_ptr() % 16 == 0),
    )


def describe_product(
    tensors: tuple, block_rows: int, block_columns: int, activations: str, fast_accumulation: bool, cap: float | None
) -> Product:
    """Checks a `signature`. Kernels take raw addresses, so nothing after this would notice a mismatch."""
    (x_shape, dtype, device), (shape, weight_dtype, weight_device), scale, bias, input_scale, layout = tensors
    n, k = shape
    block = (block_rows, block_columns)
    format_of(weight_dtype)
    if dtype not in DENSE_DTYPES:
        raise RuntimeError(f"an fp8 weight multiplies floating-point input, not {dtype}")
    if not x_shape or x_shape[-1] != k:
        raise RuntimeError(f"input {list(x_shape)} cannot be multiplied by a weight that takes {k} features")
    if weight_device != device:
        raise RuntimeError(f"the input is on {device} but the weight is on {weight_device}")
    if activations not in ACTIVATION_MODES:
        raise RuntimeError(f"activations must be one of {ACTIVATION_MODES}, not {activations!r}")
    _expect("scale", scale, (grid_shape(shape, block), torch.float32, device))
    _expect("bias", bias, bias and ((n,), dtype, device))
    _expect("input_scale", input_scale, ((1, 1), torch.float32, device) if activations == "static" else None)
    weight_strides, scale_strides, weight_is_aligned = layout
    return Product(
        device=describe(device),
        m=math.prod(x_shape[:-1]),
        n=n,
        k=k,
        out_shape=(*x_shape[:-1], n),
        dtype=dtype,
        weight_dtype=weight_dtype,
        weight_strides=weight_strides,
        weight_is_aligned=weight_is_aligned,
        block=block,
        scale_strides=scale_strides,
        has_bias=bias is not None,
        activations=activations,
        fast_accumulation=fast_accumulation,
        activation_cap=math.inf if cap is None else cap,
    )


def _expect(name: str, found: tuple | None, wanted: tuple | None) -> None:
    def spell(tensor: tuple | None) -> str:
        return "absent" if tensor is None else f"{list(tensor[0])} of {tensor[1]} on {tensor[2]}"

    if found != wanted:
        raise RuntimeError(f"{name} must be {spell(wanted)}, but is {spell(found)}")


def refusal(entry: ProductEntry, product: Product) -> str | None:
    if entry is not fallback.REFERENCE and 0 in (product.m, product.n, product.k):
        return "the product is empty"
    return entry.refusal(product)


def choose(product: Product) -> ProductEntry:
    return next(entry for entry in PRODUCTS if refusal(entry, product) is None)


@functools.lru_cache(maxsize=4096)
def plan(*call: Any) -> Multiply:
    """The function that multiplies, for the arguments of `describe_product`."""
    product = describe_product(*call)
    return choose(product).run(product)
