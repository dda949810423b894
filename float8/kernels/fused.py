"""A product in two halves, for torch.compile: Inductor fuses the first, which quantizes x, into whatever makes x.

Together they give the bytes that the table's whole product gives.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8 import reference
from float8.kernels import casts, scaled_mm, table
from float8.kernels.cuda import gemm
from float8.kernels.entry import aligned, describe
from float8.recipe import FORMATS, WHOLE

_DTYPE, _FP8 = torch.bfloat16, torch.float8_e4m3fn
_LEAST_ROWS = 512  # below this, the kernels' overlap saves more than fusion does


def pays(x: Tensor, qdata: Tensor, block_columns: int, activations: str) -> bool:
    """Asked while tracing. It costs a dynamic batch size one guard, and so at most one more graph."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    is_hopper = describe(x.device).capability == 90
    recipe_fits = qdata.dtype == _FP8 and block_columns == WHOLE and activations in ("auto", "dynamic")
    if not (is_hopper and recipe_fits and x.dtype == _DTYPE and qdata.is_contiguous()):
        return False
    sizes_fit = all(size > 0 and size % 16 == 0 for size in qdata.shape) and x.shape[-1:] == qdata.shape[-1:]
    return sizes_fit and guard_or_false(x.numel() >= _LEAST_ROWS * qdata.shape[1])


def quantize_rows(x: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    """`reference.quantize` by rows, in ops whose results Inductor cannot change."""
    bits, largest = x.view(torch.int16), FORMATS[_FP8].largest  # or a fused x would never be rounded to bfloat16

    def values() -> Tensor:  # anew for each use, or Inductor would store them in float32
        return (bits.to(torch.int32) << 16).view(torch.float32)

    amax = values().abs().amax(-1, keepdim=True)
    # Triton's float32 division is approximate. A float64 product rounds to the exact quotient.
    scale = ((amax if cap is None else amax.clamp(max=cap)).double() * (1 / largest)).float()
    scale = torch.where(amax.isfinite(), scale.clamp(min=reference.SMALLEST_SCALE), torch.nan)
    return (values().double() * scale.double().reciprocal()).float().clamp(-largest, largest).to(_FP8), scale


def multiply(x: Tensor, x_scale: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, *recipe: Any) -> Tensor:
    _, *others = table.signature(x, qdata, scale, bias, None)
    product = _plan(((x.shape, _DTYPE, x.device), *others), *recipe)
    bias = None if bias is None else aligned(bias)
    return product(aligned(x).view(-1, x.shape[-1]), x_scale.reshape(-1, 1), qdata, scale, bias)


@functools.lru_cache(maxsize=4096)
def _plan(tensors: tuple, block_rows: int, fast_accumulation: bool) -> Callable[..., Tensor]:
    p = table.describe_product(tensors, block_rows, WHOLE, "dynamic", fast_accumulation, None)
    entry = table.choose(p)
    if entry is gemm.ENTRY:
        return gemm.plan_product(p, weight_is_final=False)
    unquantized = None if entry in scaled_mm.ENTRIES else entry.run(p._replace(activations="none"))

    def product(x: Tensor, x_scale: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        if unquantized is None:
            return scaled_mm.row_wise(x, qdata, x_scale, scale, bias, p).view(p.out_shape)
        return unquantized(casts.dequantize(x, x_scale, (1, WHOLE), _DTYPE), qdata, scale, bias, None)

    return product
