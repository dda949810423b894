"""The operators that multiply by one weight, by siblings, or by groups of experts."""

from typing import Any

import torch
from torch import Tensor

from float8._compat import _torch
from float8.kernels import casts
from float8.kernels.experts.problems import Experts
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.problem import MatmulOptions, Operands
from float8.kernels.kernel import aligned
from float8.ops.library import operator, per_matrix
from float8.recipe import WHOLE, Quantized


def fake_linear(x: Tensor, qdata: Tensor, *args: Any) -> Tensor:
    _torch.check(
        x.shape[-1] == qdata.shape[-1],
        lambda: f"input {list(x.shape)} cannot be multiplied by a weight that takes {qdata.shape[-1]} features",
    )
    return x.new_empty((*x.shape[:-1], qdata.shape[-2]))


def contiguous(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


RECIPE = "int block_rows, int block_columns, str activations, bool fast_accumulation, float? activation_cap"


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


@operator(
    f"linear(Tensor x, Tensor qdata, Tensor scale, Tensor? bias, Tensor? input_scale, {RECIPE}) -> Tensor",
    fake_linear,
    _LinearWithGradient.apply,
)
def linear(
    x: Tensor, qdata: Tensor, scale: Tensor, bias: Any, input_scale: Any, rows: int, columns: int, *recipe: Any
) -> Tensor:
    """Multiplies x [..., K] by a weight [N, K], or x [E, M, K] by experts [E, N, K]."""
    options = MatmulOptions(*recipe)

    def one_matrix(_: int, x: Tensor, qdata: Tensor, scale: Tensor, input_scale: Tensor | None) -> list[Tensor]:
        weight = Quantized(qdata, scale, (rows, columns))
        return MATMUL(Operands(aligned(x), (weight,), (contiguous(bias),), input_scale, options=options))

    if qdata.ndim <= 2:
        return one_matrix(0, x, qdata, scale, input_scale)[0]
    if x.shape[:-2] != qdata.shape[:-2]:
        raise RuntimeError(f"input {list(x.shape)} does not hold a matrix for each of {list(qdata.shape)}")
    return per_matrix(one_matrix, lambda: [fake_linear(x, qdata)], x, qdata, scale, input_scale)[0]


@operator(
    f"grouped_linear(Tensor x, Tensor offsets, Tensor qdata, Tensor scale, Tensor? input_scale, "
    f"{RECIPE.replace('int ', 'SymInt ')}, Tensor? bias=None) -> Tensor",
    lambda x, offsets, qdata, *args: fake_linear(x, qdata),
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
    experts = Experts(Quantized(qdata, scale, (rows, columns)), contiguous(bias), input_scale)
    operands = experts.operands(aligned(x), offsets=offsets.to(x.device, torch.int32).contiguous())
    return MATMUL(operands._replace(options=MatmulOptions(activations, fast_accumulation, activation_cap)))[0]


def _fake_quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


@operator("_quantize_rows(Tensor x) -> (Tensor, Tensor)", _fake_quantize_rows)
def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns x as `quantized_linear` takes it."""
    qdata, scale = casts.quantize(aligned(x).view(-1, x.shape[-1]), (1, WHOLE), torch.float8_e4m3fn)
    return qdata.view(x.shape), scale.view(*x.shape[:-1], 1)


@operator(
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
    return MATMUL(Operands(fp8_x, (weight,), (contiguous(bias),), dtype=torch.bfloat16, options=options))[0]


@operator(
    f"_sibling_linears(Tensor x, Tensor[] qdatas, Tensor[] scales, Tensor?[] biases, {RECIPE}, str fingerprint) "
    "-> Tensor[]",
    lambda x, qdatas, *args: [fake_linear(x, qdata) for qdata in qdatas],
)
def sibling_linears(x: Tensor, qdatas: list, scales: list, biases: list, rows: int, columns: int, *rest: Any) -> list:
    """Does `linear` for several weights. The fingerprint is for Inductor's cache, which does not know how they join."""
    *options, _fingerprint = rest
    weights = tuple(Quantized(qdata, scale, (rows, columns)) for qdata, scale in zip(qdatas, scales, strict=True))
    return MATMUL(Operands(aligned(x), weights, tuple(map(contiguous, biases)), options=MatmulOptions(*options)))
