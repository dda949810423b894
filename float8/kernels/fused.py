"""A product in two halves, for torch.compile: Inductor fuses the first, which quantizes x, into whatever makes x.

Together they give the bytes that the table's whole product gives.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for

from float8 import reference
from float8.kernels import casts, scaled_mm, table
from float8.kernels.cuda import gemm
from float8.kernels.entry import MANY_ROWS, aligned, describe
from float8.recipe import FORMATS, WHOLE

_DTYPE, _FP8 = torch.bfloat16, torch.float8_e4m3fn


def pays(x: Tensor, qdata: Tensor, block_columns: int, activations: str, cap: float | None) -> bool:
    """Asked while tracing. It costs a dynamic batch size one guard, and so at most one more graph."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    is_hopper = describe(x.device).capability == 90
    recipe_fits = qdata.dtype == _FP8 and block_columns == WHOLE and activations in ("auto", "dynamic")
    # A cap could be any float32, and `quantize_rows` is exact only for a bfloat16 amax.
    if not (is_hopper and recipe_fits and cap is None and x.dtype == _DTYPE and qdata.is_contiguous()):
        return False
    sizes_fit = all(size > 0 and size % 16 == 0 for size in qdata.shape) and x.shape[-1:] == qdata.shape[-1:]
    return sizes_fit and guard_or_false(x.numel() >= MANY_ROWS * qdata.shape[1])


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """`reference.quantize` by rows, in ops whose results Inductor cannot change."""
    from torch._inductor.inductor_prims import force_stride_order

    # x is read twice. Unless it is stored, Inductor works it out twice, or stores some later step in 32 bits.
    x = force_stride_order(x, make_contiguous_strides_for(x.shape))
    values = (x.view(torch.int16).to(torch.int32) << 16).view(torch.float32)  # or x might not be rounded to bfloat16
    amax = values.abs().amax(-1, keepdim=True)
    # Triton's float32 division is approximate. A float64 product rounds to the exact quotient.
    scale = (amax.double() * (1 / FORMATS[_FP8].largest)).float()
    scale = torch.where(amax.isfinite(), scale.clamp(min=reference.SMALLEST_SCALE), torch.nan)
    # Float64 is too slow for every value. A bfloat16 times the reciprocal's first 16 bits is exact, and the rest
    # corrects it enough for every scale that a bfloat16 amax can give.
    reciprocal = scale.double().reciprocal()
    head = (reciprocal.view(torch.int64) & -(2**37)).view(torch.float64)
    return (values * head.float() + values * (reciprocal - head).float()).to(_FP8), scale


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
        return gemm.plan_product(p)
    if entry in scaled_mm.ENTRIES:
        return scaled_mm.plan_product(scaled_mm.row_wise, p)
    unquantized = entry.run(p._replace(activations="none"))

    def product(x: Tensor, x_scale: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        return unquantized(casts.dequantize(x, x_scale, (1, WHOLE), _DTYPE), qdata, scale, bias, None)

    return product
