"""A mixture of experts from routed tokens to summed outputs, in a few launches that never wait for the host."""

import math
from typing import Any

import torch
from torch import Tensor

from float8.kernels import casts, costs
from float8.kernels.casts.problems import Quantize
from float8.kernels.experts import steps
from float8.kernels.experts.cuda import sm90_feed_forward
from float8.kernels.experts.problems import Activate, ActivateQuantize, Mixture, ScatterRows, SortByExpert, WeightedSum
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.problem import Operands, describe_matmul
from float8.kernels.kernel import NO_ESTIMATE, Kernel, Run, never_refuses
from float8.kernels.registry import Operation
from float8.recipe import Quantized, activation_dtype, grid_shape
from float8.reference.routing import FUNCTIONS

_MOST_UNSORTED_TOKENS = 32


def check_choices(x: Any, *choices: Any) -> None:
    """Takes tensors, or their specs."""
    shape = *x.shape[:1], *choices[0].shape[-1:]
    if len(x.shape) != 2 or any(each.shape != shape or each.device != x.device for each in choices):
        found = " and ".join(f"{list(each.shape)} on {each.device}" for each in choices)
        raise RuntimeError(f"tokens {list(x.shape)} on {x.device} need choices [tokens, top_k] there, not {found}")


class _MixtureOperation(Operation):
    def describe(self, p: Mixture) -> Mixture:
        check_choices(p.x, p.ids, p.weights)
        up, down, (function, gated) = p.up.weight.qdata.shape, p.down.weight.qdata.shape, p.activation
        if function not in FUNCTIONS or len(down) != 3 or up[:2] != (down[0], down[2] << gated):
            raise RuntimeError(f"{function!r} does not lead from experts {list(up)} to {list(down)}")
        return p


def _microseconds(p: Mixture, grouping: str) -> float:
    """Counts the two products, the activation, the sum, and by offsets also the sort, rounding and scattering x."""
    products = [describe_matmul(product) for product in p.products(grouping)]
    multiplying = sum(MATMUL.ranked(product)[0].microseconds(product) for product in products)
    size = sum(2 * product.m * (product.n + product.k) for product in products)
    return multiplying + costs.streaming(p.x.device, size, launches=2 if grouping == "ids" else 5 * costs.UNOVERLAPPED)


def _unsorted_refusal(p: Mixture) -> str | None:
    if p.options.activations not in ("auto", "none"):
        return f"does not quantize activations, and the recipe's are {p.options.activations!r}"
    if p.x.shape[0] > 1 and (p.x.shape[0] > _MOST_UNSORTED_TOKENS or _microseconds(p, "ids") == NO_ESTIMATE):
        return "would read an expert again for each token that chose it"
    return None


def _plan_unsorted(p: Mixture) -> Run:
    multiply_up, multiply_down = map(MATMUL.plan, p.products("ids"))
    rows, activation = p.ids.numel(), p.activation
    activate = steps.ACTIVATE.plan(Activate(p.x.new(rows, p.up.weight.qdata.shape[1]), activation))
    weighted_sum = steps.WEIGHTED_SUM.plan(WeightedSum(p.x.new(rows, p.down.weight.qdata.shape[1]), p.weights))

    def run(call: Mixture) -> Tensor:
        x, ids, weights, up, down, _, _ = call
        (rows,) = multiply_up(up.operands(x, None, ids))
        (rows,) = multiply_down(
            down.operands(activate(Activate(rows.flatten(0, 1), activation)), None, ids.view(-1, 1))
        )
        return weighted_sum(WeightedSum(rows.flatten(0, 1), weights))

    return run


def _with_rounded_rows(product: Operands) -> Operands | None:
    """Returns the product of rows that the step before it has quantized, if its kernel wants that.

    A static scale depends on the expert, so then the product quantizes its rows itself.
    """
    if product.options.activations == "static" or not MATMUL.choose(describe_matmul(product)).arithmetic.fp8_run:
        return None
    x, (weight,) = product.x, product.weights
    block = 1, weight.block[1]
    qdata = x.new(*x.shape, dtype=activation_dtype(weight.qdata.dtype))
    rows = Quantized(qdata, x.new(*grid_shape(x.shape, block), dtype=torch.float32), block)
    return product._replace(x=rows, dtype=x.dtype, options=product.options._replace(activations="dynamic"))


def _plan_sorted(p: Mixture) -> Run:
    first, second = p.products("offsets")
    rounded_first, rounded_second = _with_rounded_rows(first), _with_rounded_rows(second)
    multiply_up, multiply_down = MATMUL.plan(rounded_first or first), MATMUL.plan(rounded_second or second)
    (experts, up_columns, _), rows, activation = p.up.weight.qdata.shape, p.ids.numel(), p.activation
    block, cap = (1, p.up.weight.block[1]), p.options.activation_cap or math.inf
    up_fp8, down_fp8 = (activation_dtype(stack.weight.qdata.dtype) for stack in (p.up, p.down))
    positions, hidden = p.ids.new(*p.ids.shape, dtype=torch.int32), p.x.new(rows, up_columns)

    sort = steps.SORT_BY_EXPERT.plan(SortByExpert(p.ids, experts))
    if rounded_first:  # once for each token, rather than for each of its choices
        quantize = casts.QUANTIZE.plan(Quantize(p.x, block, up_fp8, 0.0, cap))
        scale = p.x.new(*grid_shape(p.x.shape, block), dtype=torch.float32)
        scatter = steps.SCATTER_ROWS.plan(ScatterRows(p.x.new(*p.x.shape, dtype=up_fp8), scale, positions))
    else:
        scatter = steps.SCATTER_ROWS.plan(ScatterRows(p.x, None, positions))
    if rounded_second:
        activate = steps.ACTIVATE_QUANTIZE.plan(ActivateQuantize(hidden, activation, block, down_fp8, cap))
    else:
        activate = steps.ACTIVATE.plan(Activate(hidden, activation))
    weighted_sum = steps.WEIGHTED_SUM.plan(
        WeightedSum(p.x.new(rows, p.down.weight.qdata.shape[1]), p.weights, positions)
    )

    def run(call: Mixture) -> Tensor:
        x, ids, weights, up, down, _, _ = call
        positions, offsets = sort(SortByExpert(ids, experts))
        rows: Any  # it is rebound at each step, which frees the last one's
        if rounded_first:
            rows = quantize(Quantize(x, block, up_fp8, 0.0, cap))
            rows = Quantized._make((*scatter(ScatterRows(rows[0], rows[1], positions)), block))
        else:
            rows, _ = scatter(ScatterRows(x, None, positions))
        (rows,) = multiply_up(up.operands(rows, offsets, dtype=x.dtype))
        if rounded_second:
            rows = Quantized._make((*activate(ActivateQuantize(rows, activation, block, down_fp8, cap)), block))
        else:
            rows = activate(Activate(rows, activation))
        (rows,) = multiply_down(down.operands(rows, offsets, dtype=x.dtype))
        return weighted_sum(WeightedSum(rows, weights, positions))

    return run


# The first and the last are made of other operations, whose kernels prove themselves.
MIXTURE = _MixtureOperation(
    "mixture",
    [
        Kernel(
            "unsorted_mixture",
            _unsorted_refusal,
            _plan_unsorted,
            estimate=lambda p: _microseconds(p, "ids"),
            proves_itself="never",
            is_exact=False,
        ),
        sm90_feed_forward.KERNEL,
        Kernel(
            "reference_mixture",
            never_refuses,
            _plan_sorted,
            estimate=lambda p: _microseconds(p, "offsets"),
            is_exact=False,
        ),
    ],
    contract=f"{__package__}.contract.mixture",
)
