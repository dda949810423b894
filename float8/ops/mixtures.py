"""The operators of a whole mixture of experts, and of the steps around its products."""

from typing import Any

import torch
from torch import Tensor

from float8.kernels.experts import mixture, steps
from float8.kernels.experts.problems import Experts, Mixture, ScatterRows, SortByExpert, WeightedSum
from float8.kernels.gemm.problem import MatmulOptions
from float8.kernels.kernel import aligned
from float8.ops.library import define, operator
from float8.ops.products import RECIPE, contiguous
from float8.recipe import Quantized
from float8.reference.routing import Activation


@operator(
    "_mixture(Tensor x, Tensor ids, Tensor weights, Tensor[] qdatas, Tensor[] scales, Tensor?[] biases, "
    f"Tensor?[] input_scales, str function, bool gated, {RECIPE}) -> Tensor",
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
        Experts(Quantized(qdata, scale, (rows, columns)), contiguous(bias), input_scale)
        for qdata, scale, bias, input_scale in zip(qdatas, scales, biases, input_scales, strict=True)
    )
    inputs = aligned(x), ids.long().contiguous(), weights.contiguous()
    return mixture.MIXTURE(Mixture(*inputs, up, down, Activation(function, gated), MatmulOptions(*options)))


# The same two for weights that are whole Float8Tensors, which tensor/experts.py takes apart. Traced code that did so
# itself would gain a guard for each field that it read.
define(
    "_experts(Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
    "bool transposed, str function, bool gated) -> Tensor"
)
define("_grouped_experts(Tensor x, Tensor offsets, Tensor weight, Tensor? bias, bool transposed) -> Tensor")


def _fake_sort_rows(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    indices = (ids.new_empty(shape, dtype=torch.int32) for shape in (ids.shape, (experts,)))
    return x.new_empty(ids.numel(), x.shape[1]), *indices  # type: ignore[return-value]


@operator("_sort_rows(Tensor x, Tensor ids, int experts) -> (Tensor, Tensor, Tensor)", _fake_sort_rows)
def sort_rows(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a row for each choice in the experts' order, each choice's position there, and the experts' offsets."""
    mixture.check_choices(x, ids)
    positions, offsets = steps.SORT_BY_EXPERT(SortByExpert(ids.long().contiguous(), experts))
    return steps.SCATTER_ROWS(ScatterRows(aligned(x), None, positions))[0], positions, offsets


@operator(
    "_weighted_sum(Tensor x, Tensor weights, Tensor positions) -> Tensor",
    lambda x, weights, positions: x.new_empty(weights.shape[0], x.shape[1]),
)
def weighted_sum(x: Tensor, weights: Tensor, positions: Tensor) -> Tensor:
    """Undoes `sort_rows`, and sums each token's rows."""
    mixture.check_choices(x[: len(positions)], positions, weights)
    return steps.WEIGHTED_SUM(WeightedSum(aligned(x), weights.contiguous(), positions.int().contiguous()))
