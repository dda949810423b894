"""A mixture of experts from routed tokens to summed outputs, in a few launches that never wait for the host."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels import casts, dispatch, routing
from float8.kernels.problem import Operands, Options, describe_matmul, signature
from float8.quantized import Quantized
from float8.recipe import Block, activation_dtype
from float8.routing import Activation

_SORTING_BYTES = 16 * 10**6  # the weights that a GPU reads in the time that sorting takes


class Experts(NamedTuple):
    """One of the two stacks: a weight [experts, n, k], its biases [experts, n] and its input scales."""

    weight: Quantized
    bias: Tensor | None
    input_scale: Tensor | None

    def operands(self, x: Tensor | Quantized, **grouping: Any) -> Operands:
        return Operands(x, (self.weight,), (self.bias,), self.input_scale, **grouping)


def run(
    x: Tensor, ids: Tensor, weights: Tensor, up: Experts, down: Experts, activation: Activation, options: Options
) -> Tensor:
    """x is [tokens, hidden], and `ids` and `weights` are [tokens, top_k]."""
    if options.activations in ("auto", "none") and not _sorting_pays(ids, up, down):
        (hidden,) = dispatch.multiply(up.operands(x, ids=ids), options)
        hidden = routing.run("activate", hidden.flatten(0, 1), activation)
        (outputs,) = dispatch.multiply(down.operands(hidden, ids=ids.view(-1, 1)), options)
        return routing.run("weighted_sum", outputs.flatten(0, 1), weights, None)

    positions, offsets = routing.run("sort_by_expert", ids, len(up.weight.qdata))
    cap, fp8_options = options.activation_cap or math.inf, options._replace(activations="dynamic")

    def multiply(experts: Experts, rows: Tensor | Quantized) -> Tensor:
        operands = experts.operands(rows, offsets=offsets, dtype=x.dtype)
        return dispatch.multiply(operands, fp8_options if isinstance(rows, Quantized) else options)[0]

    def fp8_form(experts: Experts) -> tuple[Block, torch.dtype] | None:
        """The block and dtype, if rows may be rounded before their product. A static scale depends on the expert."""
        _, _, *others = signature(experts.operands(x, offsets=offsets))
        x_type = (ids.numel(), experts.weight.qdata.shape[-1]), x.dtype, x.device
        is_wanted = options.activations != "static" and _takes_fp8(x_type, None, *others, options)
        return ((1, experts.weight.block[1]), activation_dtype(experts.weight.qdata.dtype)) if is_wanted else None

    rows: Any  # rebound at each step, which frees the last one's
    if form := fp8_form(up):  # once for each token, rather than for each of its choices
        qdata, scale = routing.run("scatter_rows", *casts.quantize(x, *form, 0.0, cap), positions)
        rows = multiply(up, Quantized(qdata, scale, form[0]))
    else:
        rows = multiply(up, routing.run("scatter_rows", x, None, positions)[0])
    if form := fp8_form(down):
        qdata, scale = routing.run("activate_quantize", rows, activation, *form, cap)
        rows = Quantized(qdata, scale, form[0])
    else:
        rows = routing.run("activate", rows, activation)
    return routing.run("weighted_sum", multiply(down, rows), weights, positions)


def _sorting_pays(ids: Tensor, up: Experts, down: Experts) -> bool:
    """Unsorted, an expert is read again for each token that chose it."""
    (tokens, top_k), experts = ids.shape, len(up.weight.qdata)
    repeats = tokens * top_k - experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)
    return repeats > top_k or repeats * (up.weight.qdata.numel() + down.weight.qdata.numel()) / experts > _SORTING_BYTES


@functools.lru_cache(maxsize=4096)
def _takes_fp8(*call: Any) -> bool:
    return dispatch.choose(describe_matmul(*call)).multiplies_fp8
