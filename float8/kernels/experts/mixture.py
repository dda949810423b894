"""A mixture of experts from routed tokens to summed outputs, in a few launches that never wait for the host."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels import casts, dispatch
from float8.kernels.experts import steps as routing
from float8.kernels.experts.cuda import sm90_feed_forward
from float8.kernels.gemm.problem import Matmul, MatmulOptions, Operands, describe_matmul, signature
from float8.quantized import Quantized
from float8.recipe import Block, activation_dtype, grid_shape
from float8.routing import FUNCTIONS, Activation

_SORTING_BYTES = 16 * 10**6  # the weights that a GPU reads in the time that sorting takes
_MOST_ROWS_IN_ONE_LAUNCH = 64  # for each expert. With more it reads a weight several times
_SMALL_STEPS_MICROSECONDS, _SMALL_STEP_PER_VALUE = 9.0, 6e-7  # of sorting, scattering and activating, on an H200


class Experts(NamedTuple):
    """One of the two stacks: a weight [experts, n, k], its biases [experts, n] and its input scales."""

    weight: Quantized
    bias: Tensor | None
    input_scale: Tensor | None

    def operands(
        self, x: Any, offsets: Tensor | None = None, ids: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Operands:
        return Operands(x, (self.weight,), (self.bias,), self.input_scale, offsets, ids, dtype)


# Takes x [tokens, hidden], ids and their weights [tokens, top_k], and the two stacks.
Mix = Callable[[Tensor, Tensor, Tensor, Experts, Experts], Tensor]


class _Product(NamedTuple):
    """The arguments of `describe_matmul` for one of the stacks."""

    x: tuple
    x_scale: tuple | None
    weights: tuple
    block: Block
    input_scale: tuple | None
    offsets: tuple | None
    ids: tuple | None
    options: MatmulOptions

    @property
    def weight_shape(self) -> torch.Size:
        return self.weights[0][0][0]

    def matmul(self) -> Matmul:
        return describe_matmul(*self)

    def of_rows(self, rows: int) -> "_Product":
        return self._replace(x=((rows, self.weight_shape[-1]), *self.x[1:]))

    def by_ids(self, rows: int, choices: int) -> "_Product":
        return self.of_rows(rows)._replace(ids=((rows, choices), torch.int64, self.x[2]))

    def by_offsets(self, rows: int) -> "_Product":
        return self.of_rows(rows)._replace(offsets=(self.weight_shape[:1], torch.int32, self.x[2]))

    def of_rounded_rows(self) -> "_Product":
        x_scale = grid_shape(self.x[0], (1, self.block[1])), torch.float32, self.x[2]
        return self._replace(x_scale=x_scale, options=self.options._replace(activations="dynamic"))


def check_choices(x: Tensor, *choices: Tensor) -> None:
    if x.ndim != 2 or any(
        each.shape != (x.shape[0], choices[0].shape[-1]) or each.device != x.device for each in choices
    ):
        found = " and ".join(f"{list(each.shape)} on {each.device}" for each in choices)
        raise RuntimeError(f"tokens {list(x.shape)} on {x.device} need choices [tokens, top_k] there, not {found}")


def plan(
    x: Tensor, ids: Tensor, weights: Tensor, up: Experts, down: Experts, activation: Activation, options: MatmulOptions
) -> Mix:
    """The function for all calls whose tensors are laid out as these are. The stacks have the same block."""
    check_choices(x, ids, weights)
    products = signature(up.operands(x)), signature(down.operands(x))
    return _plan(*products, (weights.shape, weights.dtype), activation, options)


@functools.lru_cache(maxsize=4096)
def _plan(first: tuple, second: tuple, weights: tuple, activation: Activation, options: MatmulOptions) -> Mix:
    (tokens, top_k), _ = weights
    rows = tokens * top_k
    up, down = (_Product._make((*each, options)) for each in (first, second))
    _check_stacks(up.x[0], up.weight_shape, down.weight_shape, activation)
    may_stay_wide = options.activations in ("auto", "none")
    if may_stay_wide and not _sorting_pays(tokens, top_k, up.weight_shape, down.weight_shape):
        return _unsorted(up.by_ids(tokens, top_k), down.by_ids(rows, 1), activation)
    up, down = up.by_offsets(rows), down.by_offsets(rows)
    job = sm90_feed_forward.Job(up.matmul(), down.matmul(), top_k, activation)
    if may_stay_wide and _one_launch_pays(job):
        return _in_one_launch(up, down, activation, sm90_feed_forward.choose_tiling(job))
    return _in_steps(up, down, activation)


def _check_stacks(x: torch.Size, up: torch.Size, down: torch.Size, activation: Activation) -> None:
    if activation.function not in FUNCTIONS or up[:2] != (down[0], down[-1] << activation.gated):
        raise RuntimeError(f"{activation.function!r} does not lead from experts {list(up)} to {list(down)}")
    if x[1] != up[-1]:
        raise RuntimeError(f"input {list(x)} cannot be multiplied by a weight that takes {up[-1]} features")


def _sorting_pays(tokens: int, top_k: int, up: torch.Size, down: torch.Size) -> bool:
    """Unsorted, an expert is read again for each token that chose it."""
    experts = up[0]
    repeats = tokens * top_k - experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)
    return repeats > top_k or repeats * (up.numel() + down.numel()) / experts > _SORTING_BYTES


def _one_launch_pays(job: sm90_feed_forward.Job) -> bool:
    if job.up.rows_per_group > _MOST_ROWS_IN_ONE_LAUNCH or sm90_feed_forward.job_refusal(job):
        return False
    apart = sum(dispatch.ranked(p)[0].microseconds(p) for p in (job.up, job.down))
    between = _SMALL_STEPS_MICROSECONDS + _SMALL_STEP_PER_VALUE * job.up.m * (job.up.k + job.up.n)
    return sm90_feed_forward.microseconds(job, sm90_feed_forward.choose_tiling(job)) < apart + between


def _unsorted(first: _Product, second: _Product, activation: Activation) -> Mix:
    multiply_up, multiply_down = dispatch.plan(*first), dispatch.plan(*second)
    activate, weighted_sum = routing.Step("activate"), routing.Step("weighted_sum")

    def mix(x: Tensor, ids: Tensor, weights: Tensor, up: Experts, down: Experts) -> Tensor:
        (rows,) = multiply_up(up.operands(x, None, ids))
        (rows,) = multiply_down(down.operands(activate.run(rows.flatten(0, 1), activation), None, ids.view(-1, 1)))
        return weighted_sum.run(rows.flatten(0, 1), weights, None)

    return mix


def _in_one_launch(first: _Product, second: _Product, activation: Activation, tiling: sm90_feed_forward.Tiling) -> Mix:
    feed_forward, weighted_sum = routing.Step("feed_forward"), routing.Step("weighted_sum")
    in_steps = functools.cache(lambda: _in_steps(first, second, activation))

    def mix(x: Tensor, ids: Tensor, weights: Tensor, up: Experts, down: Experts) -> Tensor:
        stacks = [(each.weight.qdata, each.weight.scale, each.bias) for each in (up, down)]
        arguments = x, ids, *stacks, first.block, activation, tiling
        if feed_forward.choose(*arguments).is_reference:  # which multiplies every token by every expert
            return in_steps()(x, ids, weights, up, down)
        return weighted_sum.run(feed_forward.run(*arguments), weights, None)

    return mix


def _in_steps(first: _Product, second: _Product, activation: Activation) -> Mix:
    rounds_x, rounds_hidden = _takes_rounded_rows(first), _takes_rounded_rows(second)
    multiply_up = dispatch.plan(*first.of_rounded_rows() if rounds_x else first)
    multiply_down = dispatch.plan(*second.of_rounded_rows() if rounds_hidden else second)
    sort, scatter, weighted_sum = map(routing.Step, ("sort_by_expert", "scatter_rows", "weighted_sum"))
    activate = routing.Step("activate_quantize" if rounds_hidden else "activate")
    experts, block, cap = first.weight_shape[0], (1, first.block[1]), first.options.activation_cap or math.inf

    def mix(x: Tensor, ids: Tensor, weights: Tensor, up: Experts, down: Experts) -> Tensor:
        positions, offsets = sort.run(ids, experts)
        rows: Any  # rebound at each step, which frees the last one's
        if rounds_x:  # once for each token, rather than for each of its choices
            rows = casts.quantize(x, block, activation_dtype(up.weight.qdata.dtype), 0.0, cap)
            rows = Quantized._make((*scatter.run(*rows, positions), block))
        else:
            rows, _ = scatter.run(x, None, positions)
        (rows,) = multiply_up(up.operands(rows, offsets, dtype=x.dtype))
        if rounds_hidden:
            rows = activate.run(rows, activation, block, activation_dtype(down.weight.qdata.dtype), cap)
            rows = Quantized._make((*rows, block))
        else:
            rows = activate.run(rows, activation)
        (rows,) = multiply_down(down.operands(rows, offsets, dtype=x.dtype))
        return weighted_sum.run(rows, weights, positions)

    return mix


def _takes_rounded_rows(product: _Product) -> bool:
    """Whether the step before it should round them. A static scale depends on the expert, so that product does."""
    return product.options.activations != "static" and dispatch.choose(product.matmul()).multiplies_fp8
