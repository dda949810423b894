"""The calls of a mixture and of its steps. Their tensors are contiguous, and x starts on a 16-byte boundary."""

import math
from typing import NamedTuple

import torch

from float8.kernels.gemm.problem import MatmulOptions, Operands
from float8.kernels.specs import TensorOrSpec
from float8.recipe import Block, Quantized, grid_shape
from float8.reference.routing import Activation

_SAMPLE_TOKENS, _SAMPLE_EXPERTS = 37, 3


class Experts(NamedTuple):
    """One of the two stacks: a weight [experts, n, k], its biases [experts, n] and its input scales."""

    weight: Quantized
    bias: TensorOrSpec = None
    input_scale: TensorOrSpec = None

    def operands(
        self, x: TensorOrSpec, offsets: TensorOrSpec = None, ids: TensorOrSpec = None, dtype: torch.dtype | None = None
    ) -> Operands:
        return Operands(x, (self.weight,), (self.bias,), self.input_scale, offsets, ids, dtype)


class Mixture(NamedTuple):
    x: TensorOrSpec  # [tokens, hidden]
    ids: TensorOrSpec  # int64 [tokens, top_k]: each token's experts
    weights: TensorOrSpec  # [tokens, top_k]: the router's weight for each of them
    up: Experts
    down: Experts  # with the same block as `up`
    # Only planning reads these two.
    activation: Activation = Activation()
    options: MatmulOptions = MatmulOptions()

    def products(self, grouping: str) -> tuple[Operands, Operands]:
        """Returns the specs of a problem's two products.

        By "offsets" their rows are sorted, and by "ids" they are not.
        """
        rows, (experts, _, width) = self.ids.numel(), self.down.weight.qdata.shape
        if grouping == "ids":
            first = self.up.operands(self.x, ids=self.ids)
            second = self.down.operands(self.x.new(rows, width), ids=self.ids.new(rows, 1))
        else:
            offsets = self.x.new(experts, dtype=torch.int32)
            first = self.up.operands(self.x.new(rows, self.x.shape[1]), offsets)
            second = self.down.operands(self.x.new(rows, width), offsets)
        return first._replace(options=self.options), second._replace(options=self.options)

    def sample(self) -> "Mixture":
        block = self.up.weight.block
        hidden, width = (min(stack.weight.qdata.shape[2], 4 * (block[1] or 128)) for stack in (self.up, self.down))

        def small(stack: Experts, n: int, k: int) -> Experts:
            qdata = self.x.new(_SAMPLE_EXPERTS, n, k, dtype=stack.weight.qdata.dtype)
            scale = qdata.new(*grid_shape(qdata.shape, block), dtype=torch.float32)
            return Experts(Quantized(qdata, scale, block), stack.bias and stack.bias.new(_SAMPLE_EXPERTS, n))

        ids, weights = (each.new(_SAMPLE_TOKENS, self.ids.shape[1]) for each in (self.ids, self.weights))
        stacks = small(self.up, width << self.activation.gated, hidden), small(self.down, hidden, width)
        return Mixture(self.x.new(_SAMPLE_TOKENS, hidden), ids, weights, *stacks, self.activation)


# Each step has the arguments of its reference in float8.reference.routing, in their order.


class SortByExpert(NamedTuple):
    ids: TensorOrSpec
    experts: int

    def sample(self) -> "SortByExpert":
        is_long = self.ids.numel() > 2048  # the CUDA kernel then has more threads
        return self._replace(ids=self.ids.new(2049 if is_long else _SAMPLE_TOKENS, self.ids.shape[1]))


class ScatterRows(NamedTuple):
    x: TensorOrSpec
    scale: TensorOrSpec
    positions: TensorOrSpec

    def sample(self) -> "ScatterRows":
        return ScatterRows(*(each and each.new(_SAMPLE_TOKENS, each.shape[1]) for each in self))


class Activate(NamedTuple):
    x: TensorOrSpec
    activation: Activation

    def sample(self) -> "Activate":
        return self._replace(x=self.x.sample())


class ActivateQuantize(NamedTuple):
    x: TensorOrSpec
    activation: Activation
    block: Block
    dtype: torch.dtype
    cap: float = math.inf

    def sample(self) -> "ActivateQuantize":
        return self._replace(x=self.x.sample())


class WeightedSum(NamedTuple):
    x: TensorOrSpec
    weights: TensorOrSpec
    positions: TensorOrSpec = None

    def sample(self) -> "WeightedSum":
        weights = self.weights.new(_SAMPLE_TOKENS, self.weights.shape[1])
        positions = self.positions and self.positions.new(*weights.shape)
        return WeightedSum(self.x.new(weights.numel(), self.x.shape[1]), weights, positions)
