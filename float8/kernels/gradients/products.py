"""The backward products of `reference.gradients`, from this folder's casts and `MATMUL`."""

import functools
import itertools
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from float8._compat import _torch
from float8.kernels import casts
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.problem import MatmulOptions, Operands
from float8.kernels.gradients import QUANTIZE_COLUMNS, QUANTIZE_SCALED_ROWS, TRANSPOSE
from float8.kernels.gradients.problems import QuantizeColumns, QuantizeScaledRows, Transpose
from float8.kernels.kernel import aligned
from float8.kernels.runtime.device import is_capturing
from float8.kernels.specs import specs_of
from float8.recipe import Quantized, activation_dtype, count_blocks
from float8.reference.gradients import ROW, SUM_STEP, CastColumns, padded_length, turn_weight

_ROUNDED_AND_PROMOTED = MatmulOptions("dynamic", fast_accumulation=False)


def quantize_columns(x: Tensor, dtype: torch.dtype, factors: Tensor | None = None) -> CastColumns:
    return QUANTIZE_COLUMNS(QuantizeColumns(aligned(x), dtype, factors))


def linear_gradients(
    grad: Tensor, weight: Quantized | None, x_columns: Quantized | None
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the input's gradient if the weight is given, and the weight's if the input's columns are.

    `grad` is [M, N] for one weight, and [E, M, N] for a stack.
    """
    grad, grad_x, grad_weight, rows = aligned(grad), None, None, None
    turned, factors = (None, None) if weight is None else _turned(weight)
    if x_columns is not None:
        cast = quantize_columns(grad, x_columns.qdata.dtype, factors)
        grad_weight = _weight_gradient(cast, x_columns, grad.dtype)
        if cast.rows is not None and cast.row_scale is not None:
            rows = Quantized(cast.rows.flatten(0, -2), cast.row_scale.flatten(0, -2), ROW)
    if turned is not None:
        offsets = _even_offsets(grad)
        grad_x = _input_gradient(grad.flatten(0, -2), turned, factors, offsets, rows)
        grad_x = grad_x.view(*grad.shape[:-1], grad_x.shape[-1])
    return grad_x, grad_weight


def grouped_input_gradient(grad: Tensor, offsets: Tensor, weight: Quantized) -> Tensor:
    """Returns the gradient of rows [M, K] that were multiplied by experts [E, N, K]."""
    return _input_gradient(aligned(grad), *_turned(weight), offsets)


def grouped_weight_gradient(grad: Tensor, x: Tensor, offsets: Tensor, weight_dtype: torch.dtype) -> Tensor:
    """Returns the gradient of experts [E, N, K].

    Each sums over its own rows, and a grouped product has one length for all its sums. So experts with about as many
    rows go together, padded with zeros to the most that one of them has.
    """
    if is_capturing(x.device):
        raise RuntimeError(
            "float8: a CUDA graph cannot hold the fp8 gradient of stacked experts' weights, whose shapes follow the "
            "routing. Freeze the experts, or call float8.set_gradients(experts, None)"
        )
    spans = list(itertools.pairwise([0, *(min(end, len(x)) for end in offsets.tolist())]))
    alike = defaultdict(list)
    for expert, (start, stop) in enumerate(spans):
        if start < stop:
            alike[(count_blocks(stop - start, SUM_STEP) - 1).bit_length()].append((expert, start, stop))

    dtype = activation_dtype(weight_dtype)
    result = grad.new_zeros(len(spans), grad.shape[1], x.shape[1])
    # Masking the padding and assigning by an index would each take longer than the products.
    with_row_of_zeros = [F.pad(each, (0, 0, 0, 1)) for each in (grad, x)]
    for members in alike.values():
        _, starts, stops = torch.tensor(members, device="cpu").to(x.device, non_blocking=True).unbind(1)
        length = padded_length(max(stop - start for _, start, stop in members))
        rows = starts[:, None] + torch.arange(length, device=x.device)
        rows = rows.where(rows < stops[:, None], len(x))
        left, right = (quantize_columns(each[rows], dtype) for each in with_row_of_zeros)
        products = _weight_gradient(left, Quantized(right.columns, right.column_scale, ROW), grad.dtype)
        _torch.foreach_copy_([result[expert] for expert, _, _ in members], products.unbind())
    return result


def _transposed(qdata: Tensor, row_scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    if row_scale is None and qdata.mT.is_contiguous():
        return qdata.mT, None
    return TRANSPOSE(Transpose(qdata, row_scale))


def _turned(weight: Quantized) -> tuple[Quantized, Tensor | None]:
    return turn_weight(weight, _transposed, casts.dequantize, quantize_columns)


def _even_offsets(matrices: Tensor) -> Tensor | None:
    """Returns where each matrix of a stack ends among all its rows, or None for a single matrix."""
    if matrices.ndim == 2:
        return None
    return torch.arange(1, len(matrices) + 1, dtype=torch.int32, device=matrices.device) * matrices.shape[1]


def _input_gradient(
    grad: Tensor, turned: Quantized, factors: Tensor | None, offsets: Tensor | None, rows: Quantized | None = None
) -> Tensor:
    if factors is None:  # the product itself rounds the gradient, in groups as wide as the weight's blocks
        return _multiply(grad, turned, offsets, grad.dtype)
    if rows is None:
        dtype = activation_dtype(turned.qdata.dtype)
        qdata, scale = QUANTIZE_SCALED_ROWS(QuantizeScaledRows(grad, dtype, factors, offsets))
        rows = Quantized(qdata, scale, ROW)
    return _multiply(rows, turned, offsets, grad.dtype)


def _weight_gradient(grad: CastColumns, x_columns: Quantized, dtype: torch.dtype) -> Tensor:
    left = Quantized(grad.columns.flatten(0, -2), grad.column_scale.flatten(0, -2), ROW)
    product = _multiply(left, x_columns, _even_offsets(grad.columns), dtype)
    return product.view(*grad.columns.shape[:-1], product.shape[-1])


def _multiply(x: Tensor | Quantized, weight: Quantized, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    call = Operands(x, (weight,), offsets=offsets, dtype=dtype, options=_ROUNDED_AND_PROMOTED, is_transient=True)
    specs = specs_of(call)
    if dtype == torch.float16 and isinstance(x, Quantized) and not _stays_fp8(specs):
        # The kernel would widen x to float16, for which a gradient times a weight's scale is too small.
        return MATMUL(call._replace(dtype=torch.float32))[0].to(dtype)
    return MATMUL.plan(specs)(call)[0]


@functools.lru_cache(maxsize=1024)
def _stays_fp8(specs: Any) -> bool:
    return MATMUL.choose(MATMUL.describe(specs)).multiplies_fp8
