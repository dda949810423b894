"""`ops.linear` outside autograd, in the forms that Inductor can make the most of. All give the same bytes."""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

import float8.compile.inductor  # noqa: F401 - it joins the calls of `sibling_linears`
from float8 import ops, reference
from float8._compat import _torch
from float8.kernels.gemm.activations import FEW_ROWS, MANY_ROWS
from float8.kernels.gemm.problem import MatmulOptions
from float8.kernels.runtime.cuda.compiler import OLDEST_CAPABILITY
from float8.kernels.runtime.device import describe
from float8.recipe import FORMATS, WHOLE, Quantized
from float8.tensor.wrapper import FINGERPRINT

_FP8 = torch.float8_e4m3fn


def linear(
    x: Tensor, weight: Quantized, bias: Tensor | None, input_scale: Tensor | None, options: MatmulOptions
) -> Tensor:
    qdata, scale, block = weight
    if _quantizes_first(x, weight, options):
        # Inductor fuses plain ops into whatever makes x. But if the backward pass needs x too, it then stores x twice.
        quantize = ops.quantize_rows if x.requires_grad else quantize_rows
        return ops.quantized_linear(*quantize(x), qdata, scale, bias, block[0], options.fast_accumulation)
    if _may_share_a_launch(x, options):
        return ops.sibling_linears(x, [qdata], [scale], [bias], *block, *options, FINGERPRINT)[0]
    return ops.linear(x, qdata, scale, bias, input_scale, *block, *options)


def _may_share_a_launch(x: Tensor, options: MatmulOptions) -> bool:
    """Tells whether siblings may share a launch. It adds no guard, since the operator takes any number of rows."""
    decodes = describe(x.device).capability >= OLDEST_CAPABILITY and options.activations in ("auto", "none")
    if not (decodes and x.dtype in (torch.bfloat16, torch.float16) and x.ndim):
        return False
    return not statically_known_true(x.numel() > FEW_ROWS * x.shape[-1])


def _quantizes_first(x: Tensor, weight: Quantized, options: MatmulOptions) -> bool:
    """Tells whether x is quantized ahead of the product. A dynamic batch size pays one guard, and so one more graph."""
    qdata, is_hopper = weight.qdata, describe(x.device).capability == 90
    recipe_fits = qdata.dtype == _FP8 and weight.block[1] == WHOLE and options.activations in ("auto", "dynamic")
    # A cap could be any float32, and `quantize_rows` is exact only for a bfloat16 amax.
    is_exact = options.activation_cap is None and x.dtype == torch.bfloat16
    if not (is_hopper and recipe_fits and is_exact and qdata.is_contiguous()):
        return False
    sizes_fit = all(size > 0 and size % 16 == 0 for size in qdata.shape) and x.shape[-1:] == qdata.shape[-1:]
    return sizes_fit and guard_or_false(x.numel() >= MANY_ROWS * qdata.shape[1])


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes rows as `reference.quantize` does, in ops whose results Inductor cannot change."""
    # x is read twice. Unless it is stored, Inductor works it out twice, or stores some later step in 32 bits.
    if _torch.force_stride_order:
        x = _torch.force_stride_order(x, [math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim)])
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
