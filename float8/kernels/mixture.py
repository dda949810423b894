"""A mixture of experts from routed tokens to summed outputs, in a few launches that never wait for the host."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels import casts, dispatch, routing
from float8.kernels.kernel import Kernel
from float8.kernels.problem import Multiply, Operands, Options, describe_matmul, signature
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

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight.qdata, self.weight.scale, self.bias, self.input_scale


class _Steps:
    """Runs each step with the kernel that the first such call chose. Choosing takes the host longer than launching."""

    def __init__(self) -> None:
        self._products: dict[str, Multiply] = {}
        self._jobs: dict[str, Kernel] = {}
        self._takes_fp8: dict[str, bool] = {}

    def multiply(self, stack: str, operands: Operands, options: Options) -> Tensor:
        if stack not in self._products:
            self._products[stack] = dispatch.plan(*signature(operands), options)
        return self._products[stack](operands)[0]

    def route(self, job: str, *arguments: Any) -> Any:
        kernel = self._jobs.get(job) or routing.choose(job, *arguments)
        if not kernel.is_reference:  # which may only stand in until another has proved itself
            self._jobs[job] = kernel
        return kernel.run(*arguments)

    def takes_fp8(self, stack: str, operands: Operands, rows: int, options: Options) -> bool:
        """Whether the stack's kernel rounds its input, which does not exist yet and will have so many rows."""
        if stack not in self._takes_fp8:
            (_, dtype, device), *others = signature(operands)
            x_type = (rows, operands.weights[0].qdata.shape[-1]), dtype, device
            call: tuple = x_type, *others, options
            self._takes_fp8[stack] = dispatch.choose(describe_matmul(*call)).multiplies_fp8
        return self._takes_fp8[stack]


@functools.lru_cache(maxsize=4096)
def _steps_for(*call: Hashable) -> _Steps:
    return _Steps()


def _layout_of(tensor: Tensor | None) -> Hashable:
    return (
        None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16)
    )


def run(
    x: Tensor, ids: Tensor, weights: Tensor, up: Experts, down: Experts, activation: Activation, options: Options
) -> Tensor:
    """x is [tokens, hidden], and `ids` and `weights` are [tokens, top_k]."""
    layouts = map(_layout_of, (x, ids, weights, *up.tensors(), *down.tensors()))
    steps = _steps_for(*layouts, up.weight.block, down.weight.block, activation, options)
    if options.activations in ("auto", "none") and not _sorting_pays(ids, up, down):
        hidden = steps.multiply("up", up.operands(x, ids=ids), options)
        hidden = steps.route("activate", hidden.flatten(0, 1), activation)
        outputs = steps.multiply("down", down.operands(hidden, ids=ids.view(-1, 1)), options)
        return steps.route("weighted_sum", outputs.flatten(0, 1), weights, None)

    positions, offsets = steps.route("sort_by_expert", ids, up.weight.qdata.shape[0])
    cap, stacks = options.activation_cap or math.inf, {"up": up, "down": down}

    def multiply(stack: str, rows: Tensor | Quantized) -> Tensor:
        own_options = options._replace(activations="dynamic") if isinstance(rows, Quantized) else options
        return steps.multiply(stack, stacks[stack].operands(rows, offsets=offsets, dtype=x.dtype), own_options)

    def fp8_form(stack: str) -> tuple[Block, torch.dtype] | None:
        """The block and dtype, if rows may be rounded before their product. A static scale depends on the expert."""
        (qdata, _, block), operands = stacks[stack].weight, stacks[stack].operands(x, offsets=offsets)
        is_wanted = options.activations != "static" and steps.takes_fp8(stack, operands, ids.numel(), options)
        return ((1, block[1]), activation_dtype(qdata.dtype)) if is_wanted else None

    rows: Any  # rebound at each step, which frees the last one's
    if form := fp8_form("up"):  # once for each token, rather than for each of its choices
        qdata, scale = steps.route("scatter_rows", *casts.quantize(x, *form, 0.0, cap), positions)
        rows = multiply("up", Quantized(qdata, scale, form[0]))
    else:
        rows = multiply("up", steps.route("scatter_rows", x, None, positions)[0])
    if form := fp8_form("down"):
        qdata, scale = steps.route("activate_quantize", rows, activation, *form, cap)
        rows = Quantized(qdata, scale, form[0])
    else:
        rows = steps.route("activate", rows, activation)
    return steps.route("weighted_sum", multiply("down", rows), weights, positions)


def _sorting_pays(ids: Tensor, up: Experts, down: Experts) -> bool:
    """Unsorted, an expert is read again for each token that chose it."""
    (tokens, top_k), experts = ids.shape, up.weight.qdata.shape[0]
    repeats = tokens * top_k - experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)
    return repeats > top_k or repeats * (up.weight.qdata.numel() + down.weight.qdata.numel()) / experts > _SORTING_BYTES
