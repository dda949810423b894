"""fp8 x fp8 products through `torch._scaled_mm`, with its limits per GPU and per torch build."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from float8 import reference
from float8.kernels import casts
from float8.kernels.entry import Entry, Multiply, Product, ProductEntry, aligned, fp8_cores_refusal, quantizing_first
from float8.recipe import WHOLE, count_blocks


def _multiply(x: Tensor, weight: Tensor, x_scale: Tensor, scale: Tensor, bias: Tensor | None, p: Product) -> Tensor:
    return torch._scaled_mm(x, weight.T, x_scale, scale, bias, out_dtype=p.dtype, use_fast_accum=p.fast_accumulation)


def tensor_wise(x: Tensor, weight: Tensor, x_scale: Tensor, scale: Tensor, bias: Tensor | None, p: Product) -> Tensor:
    return _multiply(x, weight, aligned(x_scale), aligned(scale), bias, p)


def row_wise(x: Tensor, weight: Tensor, x_scale: Tensor, scale: Tensor, bias: Tensor | None, p: Product) -> Tensor:
    scale = reference.scales_of_rows(scale, p.block, slice(0, p.n), p.k)
    return _multiply(x, weight, aligned(x_scale.expand(len(x), 1)), aligned(scale.expand(p.n, 1)).view(1, -1), bias, p)


def block_wise(x: Tensor, weight: Tensor, x_scale: Tensor, scale: Tensor, bias: Tensor | None, p: Product) -> Tensor:
    rows = len(x)  # cuBLAS reads their scales in fours, and some torch versions let it read past the end
    if rows % 4:
        x = F.pad(x.view(torch.uint8), (0, 0, 0, -rows % 4)).view(x.dtype)
        x_scale = F.pad(x_scale, (0, 0, 0, -rows % 4))
    # This mode has no fast accumulation.
    return torch._scaled_mm(x, weight.T, x_scale.T.contiguous().T, aligned(scale).T, bias, out_dtype=p.dtype)[:rows]


def _tensor_wise_refusal(p: Product) -> str | None:
    fits = p.block == (WHOLE, WHOLE) and p.activations == "static"
    return None if fits else "needs one scale for the weight and a static one for the activations"


def _row_wise_refusal(p: Product) -> str | None:
    return "needs one scale for each whole row" if p.has_block_scales else None


def _block_wise_refusal(p: Product) -> str | None:
    if p.block != (128, 128) or p.activations == "static":
        return "needs 128 x 128 blocks and dynamic activation scales"
    if p.device.capability != 90:
        return f"needs sm90, and this GPU is sm{p.device.capability}"
    # The blocks along K are read in fours too, and torch versions disagree on how to pad them.
    return None if p.k % 512 == 0 else f"needs K to be a multiple of 512, not {p.k}"


def _common_refusal(p: Product) -> str | None:
    if reason := fp8_cores_refusal(p):
        return reason
    if p.dtype == torch.float64:
        return "does not take torch.float64"
    if p.n % 16 or p.k % 16:
        return f"needs N and K to be multiples of 16, not {p.n} and {p.k}"
    if p.weight_strides != (p.k, 1) or not p.weight_is_aligned:
        return "needs a contiguous weight that starts on a 16-byte boundary"
    return None


def plan_product(route: Callable[..., Tensor], p: Product) -> Callable[..., Tensor]:
    """The product of activations that are already fp8."""
    adds_bias_itself = p.dtype != torch.float32  # torch refuses a bias with a float32 result

    def multiply(x: Tensor, x_scale: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None or adds_bias_itself:
            return route(x, qdata, x_scale, scale, bias, p).view(p.out_shape)
        return route(x, qdata, x_scale, scale, None, p).add_(bias).view(p.out_shape)

    return multiply


def _plan(route: Callable[..., Tensor], p: Product) -> Multiply:
    return quantizing_first(plan_product(route, p), p, casts.quantize)


@functools.cache
def probe(route: Callable[..., Tensor], p: Product) -> str | None:
    """Tries a small product once. Which modes exist depends on how torch was built, and nothing reports it."""
    zeros = functools.partial(torch.zeros, device=p.device.handle)
    scale = zeros(count_blocks(p.n, p.block[0]), count_blocks(p.k, p.block[1]), dtype=torch.float32)
    bias = zeros(p.n, dtype=p.dtype) if p.has_bias else None
    input_scale = zeros(1, 1, dtype=torch.float32) + 1 if p.activations == "static" else None
    try:
        _plan(route, p)(zeros(p.m, p.k, dtype=p.dtype), zeros(p.n, p.k, dtype=p.weight_dtype), scale, bias, input_scale)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return "this torch build refuses it: " + str(error).partition("\n")[0]
    return None


def _sample_of(p: Product) -> Product:
    """A small product of the same kind, the same for every shape."""
    m, n, k = 32, 256, 512
    block = p.block if p.block in ((128, 128), (WHOLE, WHOLE)) and p.k > p.block[1] else (1, WHOLE)
    return p._replace(m=m, n=n, k=k, out_shape=(m, n), block=block, weight_strides=(k, 1), scale_strides=(0, 0))


def _entry(name: str, route: Callable[..., Tensor], own_refusal: Callable[[Product], str | None]) -> ProductEntry:
    def refusal(p: Product) -> str | None:
        return _common_refusal(p) or own_refusal(p) or probe(route, _sample_of(p))

    return Entry(name, refusal, functools.partial(_plan, route))


ENTRIES = [
    _entry("scaled_mm_tensor", tensor_wise, _tensor_wise_refusal),
    _entry("scaled_mm_row", row_wise, _row_wise_refusal),
    _entry("scaled_mm_block", block_wise, _block_wise_refusal),
]
