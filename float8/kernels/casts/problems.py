"""The calls of the casts. Each has the arguments of its reference, in their order."""

import math
from typing import NamedTuple

import torch

from float8.kernels.specs import TensorOrSpec
from float8.recipe import Block, grid_shape


class Quantize(NamedTuple):
    x: TensorOrSpec
    block: Block
    dtype: torch.dtype
    amax_min: float = 0.0
    amax_max: float = math.inf
    scale: TensorOrSpec = None  # a stored one, in place of one that fits x

    def sample(self) -> "Quantize":
        x = self.x.sample()
        return self._replace(x=x, scale=self.scale and self.scale.new(*grid_shape(x.shape, self.block)))


class Dequantize(NamedTuple):
    qdata: TensorOrSpec
    scale: TensorOrSpec
    block: Block
    dtype: torch.dtype

    def sample(self) -> "Dequantize":
        qdata = self.qdata.sample()
        return self._replace(qdata=qdata, scale=self.scale.new(*grid_shape(qdata.shape, self.block)))


class StochasticRound(NamedTuple):
    x: TensorOrSpec
    dtype: torch.dtype
    seed: TensorOrSpec
    first_index: int = 0  # of x's first element, in the tensor that x is a part of

    def sample(self) -> "StochasticRound":
        x = self.x.new(2**14 + self.x.numel() % 8)._replace(is_aligned=self.x.is_aligned)
        return self._replace(x=x, first_index=self.first_index % 8)


class MergeLora(NamedTuple):
    qdata: TensorOrSpec
    scale: TensorOrSpec
    block: Block
    adapters: tuple[tuple[TensorOrSpec, TensorOrSpec, float], ...]  # each one's up, down and strength
    seed: TensorOrSpec
    first_index: int = 0

    def sample(self) -> "MergeLora":
        rows, columns = (qdata := self.qdata.sample()).shape
        adapters = tuple((up.new(rows, 17), down.new(17, columns), 0.5) for up, down, _ in self.adapters)
        scale = self.scale.new(*grid_shape(qdata.shape, self.block))
        return MergeLora(qdata, scale, self.block, adapters, self.seed, self.first_index % 8)
