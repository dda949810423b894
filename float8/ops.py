"""The `torch.ops.float8` operators: schemas, fakes and autograd. Eager and compiled code both run these.

A weight is `qdata` [..., N, K] with a grid `scale`, whose blocks are `block_rows` x `block_columns`; 0 spans the
whole dimension. Results are always contiguous. Exported programs name these schemas, so they only ever gain
trailing arguments with defaults.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from float8 import reference
from float8._compat import _torch
from float8.autograd import autograd_kernel
from float8.kernels import casts
from float8.kernels.experts import mixture, steps
from float8.kernels.experts.problems import Experts, Mixture, ScatterRows, SortByExpert, WeightedSum
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.problem import MatmulOptions, Operands
from float8.kernels.kernel import aligned
from float8.kernels.runtime.device import is_capturing
from float8.recipe import WHOLE, Block, Quantized, format_of, grid_shape
from float8.reference.routing import Activation

_library = torch.library.Library("float8", "DEF")


def _define(schema: str, implementation: Callable | None = None, with_gradient: Callable | None = None) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.float8, name).default
    _library.impl(name, autograd_kernel(op, implementation, with_gradient), "Autograd", with_keyset=True)
    return op


def _operator(schema: str, fake: Callable, with_gradient: Callable | None = None) -> Callable[[Callable], Any]:
    def register(implementation: Callable) -> Any:
        op = _define(schema, implementation, with_gradient)
        _library.impl(op, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(op, fake, lib=_library)
        return op

    return register


def _per_matrix(function: Callable[..., Sequence[Tensor]], fake: Callable[[], Sequence[Tensor]], *stacks: Any) -> Any:
    """Maps `function(position, *matrices)` over the leading dimensions of stacked experts."""
    if stacks[0].ndim == 2:
        return tuple(result.contiguous() for result in function(0, *stacks))
    results = fake()
    for position, index in enumerate(itertools.product(*map(range, stacks[0].shape[:-2]))):
        matrices = (None if stack is None else stack[index] for stack in stacks)
        for result, matrix in zip(results, function(position, *matrices), strict=True):
            result[index] = matrix
    return results


def check_scale(values: Tensor, scale: Tensor, block: Block) -> None:
    wanted = grid_shape(values.shape, block)
    if (scale.shape, scale.dtype, scale.device) != (wanted, torch.float32, values.device):
        raise RuntimeError(
            f"scale must be {list(wanted)} of torch.float32 on {values.device}, "
            f"but is {list(scale.shape)} of {scale.dtype} on {scale.device}"
        )


def _check_seed(seed: Tensor | None, device: torch.device) -> None:
    if seed is not None and (seed.shape, seed.dtype, seed.device) != ((), torch.int64, device):
        raise RuntimeError(f"seed must be a torch.int64 scalar on {device}")


def _require_finite(scale: Tensor, subject: str) -> None:
    # A graph capture cannot wait for the answer. There the scale stays NaN, and so does every product.
    if not is_capturing(scale.device) and not scale.isfinite().all():
        raise ValueError(f"{subject} holds NaN or inf, which an fp8 weight cannot store")


def _fake_linear(x: Tensor, qdata: Tensor, *args: Any) -> Tensor:
    _torch.check(
        x.shape[-1] == qdata.shape[-1],
        lambda: f"input {list(x.shape)} cannot be multiplied by a weight that takes {qdata.shape[-1]} features",
    )
    return x.new_empty((*x.shape[:-1], qdata.shape[-2]))


def _contiguous(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


_RECIPE = "int block_rows, int block_columns, str activations, bool fast_accumulation, float? activation_cap"


class _LinearWithGradient(torch.autograd.Function):
    """Gradients pass straight through the rounding of activations, and are never rounded to fp8 themselves."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _, qdata, scale, _, _, ctx.block_rows, ctx.block_columns, *_ = arguments
        ctx.save_for_backward(qdata, scale)
        return linear(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qdata, scale = ctx.saved_tensors
        x_wants_it, qdata_wants_it, scale_wants_it, bias_wants_it, *others = ctx.needs_input_grad
        if qdata_wants_it or scale_wants_it or any(others):
            raise RuntimeError("float8: fp8 data and scales have no gradient. A whole Float8Tensor may require one")
        grad_x = grad_bias = None
        if x_wants_it:
            grad_x = linear(grad, qdata.mT, scale.mT, None, None, ctx.block_columns, ctx.block_rows, *MatmulOptions())
        if bias_wants_it:
            grad_bias = grad.sum_to_size(grad.shape[-1:])
        return grad_x, None, None, grad_bias, *(None for _ in others)


@_operator(
    f"linear(Tensor x, Tensor qdata, Tensor scale, Tensor? bias, Tensor? input_scale, {_RECIPE}) -> Tensor",
    _fake_linear,
    _LinearWithGradient.apply,
)
def linear(
    x: Tensor, qdata: Tensor, scale: Tensor, bias: Any, input_scale: Any, rows: int, columns: int, *recipe: Any
) -> Tensor:
    """Multiplies x [..., K] by a weight [N, K], or x [E, M, K] by experts [E, N, K]."""
    options = MatmulOptions(*recipe)

    def one_matrix(_: int, x: Tensor, qdata: Tensor, scale: Tensor, input_scale: Tensor | None) -> list[Tensor]:
        weight = Quantized(qdata, scale, (rows, columns))
        return MATMUL(Operands(aligned(x), (weight,), (_contiguous(bias),), input_scale, options=options))

    if qdata.ndim <= 2:
        return one_matrix(0, x, qdata, scale, input_scale)[0]
    if x.shape[:-2] != qdata.shape[:-2]:
        raise RuntimeError(f"input {list(x.shape)} does not hold a matrix for each of {list(qdata.shape)}")
    return _per_matrix(one_matrix, lambda: [_fake_linear(x, qdata)], x, qdata, scale, input_scale)[0]


@_operator(
    f"grouped_linear(Tensor x, Tensor offsets, Tensor qdata, Tensor scale, Tensor? input_scale, "
    f"{_RECIPE.replace('int ', 'SymInt ')}, Tensor? bias=None) -> Tensor",
    lambda x, offsets, qdata, *args: _fake_linear(x, qdata),
)
def grouped_linear(
    x: Tensor,
    offsets: Tensor,
    qdata: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    rows: int,
    columns: int,
    activations: str,
    fast_accumulation: bool,
    activation_cap: float | None,
    bias: Tensor | None = None,
) -> Tensor:
    """Multiplies rows of x [M, K] by experts [E, N, K]. Each expert's rows end at its offset, and others give zeros."""
    experts = Experts(Quantized(qdata, scale, (rows, columns)), _contiguous(bias), input_scale)
    operands = experts.operands(aligned(x), offsets=offsets.to(x.device, torch.int32).contiguous())
    return MATMUL(operands._replace(options=MatmulOptions(activations, fast_accumulation, activation_cap)))[0]


# Exported programs never name the operators that start with an underscore.
@_operator(
    "_mixture(Tensor x, Tensor ids, Tensor weights, Tensor[] qdatas, Tensor[] scales, Tensor?[] biases, "
    f"Tensor?[] input_scales, str function, bool gated, {_RECIPE}) -> Tensor",
    lambda x, ids, weights, qdatas, *args: x.new_empty(x.shape[0], qdatas[1].shape[1]),
)
def mixture_of_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    qdatas: list[Tensor],
    scales: list[Tensor],
    biases: list[Tensor | None],
    input_scales: list[Tensor | None],
    function: str,
    gated: bool,
    rows: int,
    columns: int,
    *options: Any,
) -> Tensor:
    """Sums each token's experts, times their weights. The lists hold the first product's operands and the second's."""
    up, down = (
        Experts(Quantized(qdata, scale, (rows, columns)), _contiguous(bias), input_scale)
        for qdata, scale, bias, input_scale in zip(qdatas, scales, biases, input_scales, strict=True)
    )
    inputs = aligned(x), ids.long().contiguous(), weights.contiguous()
    return mixture.MIXTURE(Mixture(*inputs, up, down, Activation(function, gated), MatmulOptions(*options)))


# The same two for weights that are whole Float8Tensors, which tensor/experts.py takes apart. Traced code that did so
# itself would gain a guard for each field that it read.
_define(
    "_experts(Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
    "bool transposed, str function, bool gated) -> Tensor"
)
_define("_grouped_experts(Tensor x, Tensor offsets, Tensor weight, Tensor? bias, bool transposed) -> Tensor")


def _fake_sort_rows(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    indices = (ids.new_empty(shape, dtype=torch.int32) for shape in (ids.shape, (experts,)))
    return x.new_empty(ids.numel(), x.shape[1]), *indices  # type: ignore[return-value]


@_operator("_sort_rows(Tensor x, Tensor ids, int experts) -> (Tensor, Tensor, Tensor)", _fake_sort_rows)
def sort_rows(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a row for each choice in the experts' order, each choice's position there, and the experts' offsets."""
    mixture.check_choices(x, ids)
    positions, offsets = steps.SORT_BY_EXPERT(SortByExpert(ids.long().contiguous(), experts))
    return steps.SCATTER_ROWS(ScatterRows(aligned(x), None, positions))[0], positions, offsets


@_operator(
    "_weighted_sum(Tensor x, Tensor weights, Tensor positions) -> Tensor",
    lambda x, weights, positions: x.new_empty(weights.shape[0], x.shape[1]),
)
def weighted_sum(x: Tensor, weights: Tensor, positions: Tensor) -> Tensor:
    """Undoes `sort_rows`, and sums each token's rows."""
    mixture.check_choices(x[: len(positions)], positions, weights)
    return steps.WEIGHTED_SUM(WeightedSum(aligned(x), weights.contiguous(), positions.int().contiguous()))


@_operator(
    "_quantized_linear(Tensor x, Tensor x_scale, Tensor qdata, Tensor scale, Tensor? bias, int block_rows, "
    "bool fast_accumulation) -> Tensor",
    lambda x, x_scale, qdata, *args: x.new_empty((*x.shape[:-1], qdata.shape[0]), dtype=torch.bfloat16),
)
def quantized_linear(
    x: Tensor, x_scale: Tensor, qdata: Tensor, scale: Tensor, bias: Any, block_rows: int, fast_accumulation: bool
) -> Tensor:
    """Does `linear` for an x that is already fp8 by rows."""
    fp8_x = Quantized(aligned(x), x_scale.reshape(-1, 1), (1, WHOLE))
    weight, options = Quantized(qdata, scale, (block_rows, WHOLE)), MatmulOptions("dynamic", fast_accumulation)
    return MATMUL(Operands(fp8_x, (weight,), (_contiguous(bias),), dtype=torch.bfloat16, options=options))[0]


@_operator(
    f"_sibling_linears(Tensor x, Tensor[] qdatas, Tensor[] scales, Tensor?[] biases, {_RECIPE}, str fingerprint) "
    "-> Tensor[]",
    lambda x, qdatas, *args: [_fake_linear(x, qdata) for qdata in qdatas],
)
def sibling_linears(x: Tensor, qdatas: list, scales: list, biases: list, rows: int, columns: int, *rest: Any) -> list:
    """Does `linear` for several weights. The fingerprint is for Inductor's cache, which does not know how they join."""
    *options, _fingerprint = rest
    weights = tuple(Quantized(qdata, scale, (rows, columns)) for qdata, scale in zip(qdatas, scales, strict=True))
    return MATMUL(Operands(aligned(x), weights, tuple(map(_contiguous, biases)), options=MatmulOptions(*options)))


def _fake_quantize(values: Tensor, dtype: torch.dtype, rows: int, columns: int, *args: Any) -> tuple[Tensor, Tensor]:
    scale = values.new_empty(grid_shape(values.shape, (rows, columns)), dtype=torch.float32)
    return values.new_empty(values.shape, dtype=dtype), scale


@_operator(
    "quantize(Tensor values, ScalarType dtype, int block_rows, int block_columns, float? amax_min, float? amax_max, "
    "Tensor? old_scale, Tensor? seed) -> (Tensor, Tensor)",
    _fake_quantize,
)
def quantize(
    values: Tensor,
    dtype: torch.dtype,
    block_rows: int,
    block_columns: int,
    amax_min: float | None,
    amax_max: float | None,
    old_scale: Tensor | None,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns data and scales. A seed makes it round stochastically, and an `old_scale` makes it move few values."""
    block, bounds = (block_rows, block_columns), (amax_min or 0.0, amax_max or math.inf)
    format_of(dtype)
    _check_seed(seed, values.device)
    if old_scale is not None:
        check_scale(values, old_scale, block)

    def one_matrix(position: int, matrix: Tensor, old_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        if seed is None and old_scale is None:
            return casts.quantize(matrix, block, dtype, *bounds)
        amax = reference.block_amax(matrix, block)
        if old_scale is None:
            scale = reference.scale_for(amax, dtype, *bounds)
        else:
            scale = reference.refitted_scale(old_scale, amax, dtype)
        rounding = (
            reference.round_nearest if seed is None else casts.stochastic_rounding(seed, position * matrix.numel())
        )
        return reference.encode(matrix, scale, block, dtype, rounding), scale

    qdata, scale = _per_matrix(one_matrix, lambda: _fake_quantize(values, dtype, *block), values, old_scale)
    _require_finite(scale, "the tensor")
    return qdata, scale


def _fake_dequantize(qdata: Tensor, scale: Tensor, block_rows: int, block_columns: int, dtype: torch.dtype) -> Tensor:
    return qdata.new_empty(qdata.shape, dtype=dtype)


@_operator(
    "dequantize(Tensor qdata, Tensor scale, int block_rows, int block_columns, ScalarType dtype) -> Tensor",
    _fake_dequantize,
)
def dequantize(qdata: Tensor, scale: Tensor, block_rows: int, block_columns: int, dtype: torch.dtype) -> Tensor:
    block = (block_rows, block_columns)
    format_of(qdata.dtype)
    check_scale(qdata, scale, block)
    return _per_matrix(
        lambda _, qdata, scale: [casts.dequantize(qdata, scale, block, dtype)],
        lambda: [_fake_dequantize(qdata, scale, *block, dtype)],
        qdata,
        scale,
    )[0]


@_operator(
    "stochastic_round(Tensor x, ScalarType dtype, Tensor seed) -> Tensor",
    lambda x, dtype, seed: x.new_empty(x.shape, dtype=dtype),
)
def stochastic_round(x: Tensor, dtype: torch.dtype, seed: Tensor) -> Tensor:
    format_of(dtype)
    _check_seed(seed, x.device)
    return casts.stochastic_round(x, dtype, seed)


def _fake_merge_lora(qdata: Tensor, scale: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return qdata.new_empty(qdata.shape), scale.new_empty(scale.shape)


@_operator(
    "merge_lora(Tensor qdata, Tensor scale, int block_rows, int block_columns, Tensor[] ups, Tensor[] downs, "
    "float[] strengths, Tensor seed) -> (Tensor, Tensor)",
    _fake_merge_lora,
)
def merge_lora(
    qdata: Tensor,
    scale: Tensor,
    block_rows: int,
    block_columns: int,
    ups: list[Tensor],
    downs: list[Tensor],
    strengths: list[float],
    seed: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merges sum(strength * up @ down) into data and scales, for ups [..., N, rank] and downs [..., rank, K]."""
    block = (block_rows, block_columns)
    format_of(qdata.dtype)
    check_scale(qdata, scale, block)
    _check_seed(seed, qdata.device)
    for up, down in zip(ups, downs, strict=True):
        fits = up.shape[:-1] == qdata.shape[:-1] and down.shape == (*qdata.shape[:-2], up.shape[-1], qdata.shape[-1])
        if not fits or not up.device == down.device == qdata.device:
            raise RuntimeError(
                f"up {list(up.shape)} @ down {list(down.shape)} must be {list(qdata.shape)} on {qdata.device}"
            )

    def one_matrix(position: int, qdata: Tensor, scale: Tensor, *factors: Tensor) -> tuple[Tensor, Tensor]:
        adapters = list(zip(factors[: len(ups)], factors[len(ups) :], strengths, strict=True))
        return casts.merge_lora(qdata, scale, block, adapters, seed, position * qdata.numel())

    merged = _per_matrix(one_matrix, lambda: _fake_merge_lora(qdata, scale), qdata, scale, *ups, *downs)
    _require_finite(merged[1], "the merged weight")
    return merged


def seed_tensor(seed: int | None, device: torch.device) -> Tensor:
    """Seeds are tensors so that compiled code and CUDA graphs draw a new one each time that they run."""
    if seed is None:
        return torch.randint(2**62, (), dtype=torch.int64, device=device)
    if isinstance(seed, bool) or not isinstance(seed, int) or not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must be None or an integer that fits 64 bits, not {seed!r}")
    return torch.full((), seed - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device)
