"""A product `x @ weight.T + bias`: its tensors, and the description from which a kernel is chosen and planned."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels.gemm.mxfp8 import MX
from float8.kernels.kernel import bounded
from float8.kernels.runtime.device import Device
from float8.kernels.specs import TensorOrSpec, TensorSpec
from float8.recipe import ACTIVATION_MODES, DENSE_DTYPES, Block, Quantized, count_blocks, format_of, grid_shape

_SAMPLE_ROWS, _SAMPLE_COLUMNS, _SAMPLE_GROUPS = 160, 256, 3


class MatmulOptions(NamedTuple):
    """A recipe's fields by these names, in the order of the operators' last arguments."""

    activations: str = "none"
    fast_accumulation: bool = False
    activation_cap: float | None = None


class Operands(NamedTuple):
    """The call of a product. All tensors but the weights are contiguous, and x starts on a 16-byte boundary."""

    x: TensorOrSpec  # a Tensor [..., k], or Quantized [..., k] with a grid over its m rows
    weights: tuple[Quantized, ...]  # each [n, k], or [groups, n, k]. They have the same block
    biases: tuple[TensorOrSpec, ...] = (None,)  # each [n], or [groups, n]
    input_scale: TensorOrSpec = None  # for static activations: [1, 1], or [groups, 1, 1]
    # Stacked experts need one of these two. A row that no expert takes gives zeros.
    offsets: TensorOrSpec = None  # int32 [groups]: where each expert's rows of x end
    ids: TensorOrSpec = None  # int64 [rows of x, choices]: the experts of each row. The result is [rows, choices, n]
    dtype: torch.dtype | None = None  # of the results, if x is Quantized
    options: MatmulOptions = MatmulOptions()  # only planning reads them
    is_transient: bool = False  # the weight is made for this product alone, as a gradient's operands are


# Gives a new tensor for each weight, which is no view.
Multiply = Callable[[Operands], list[Tensor]]


class WeightLayout(NamedTuple):
    n: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    is_aligned: bool  # it starts on a 16-byte boundary
    scale_strides: tuple[int, ...]
    has_bias: bool
    group_stride: int = 0
    scale_group_stride: int = 0


@dataclasses.dataclass(frozen=True)
class Matmul:
    """The problem of a product, which is what kernels read from the specs of its Operands."""

    device: Device
    batch_shape: tuple[int, ...]  # the results' leading dimensions, which hold their m rows
    k: int
    dtype: torch.dtype  # of the biases, the results, and x unless that is fp8
    weights: tuple[WeightLayout, ...]  # several are siblings, such as attention's q, k and v
    block: Block
    activations: str
    fast_accumulation: bool = False
    activation_cap: float = math.inf
    x_is_fp8: bool = False
    groups: int = 1  # the number of stacked experts
    grouping: str | None = None  # "offsets" or "ids": which of the operands gives each row its expert
    is_transient: bool = dataclasses.field(default=False, compare=False)

    @functools.cached_property
    def m(self) -> int:
        return math.prod(self.batch_shape)

    @functools.cached_property
    def n(self) -> int:
        return sum(weight.n for weight in self.weights)

    @property
    def weight(self) -> WeightLayout:
        return self.weights[0]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.batch_shape, self.n

    @property
    def must_quantize_activations(self) -> bool:
        return self.activations in ("dynamic", "static")

    @functools.cached_property
    def has_block_scales(self) -> bool:
        """Whether the scale changes along k."""
        return count_blocks(self.k, self.block[1]) > 1

    @property
    def has_mxfp8_groups(self) -> bool:
        return self.has_block_scales and self.block[1] == MX[1]

    @functools.cached_property
    def active_groups(self) -> float:
        """How many experts have rows, if each row draws one at random."""
        return self.groups * (1 - (1 - 1 / max(self.groups, 1)) ** self.m)

    @functools.cached_property
    def rows_per_group(self) -> float:
        return self.m / max(self.active_groups, 1)

    @functools.cached_property
    def weight_bytes(self) -> float:
        """The size of the data and scales of those experts that have rows."""
        return self.active_groups * self.n * self.k * (1 + 4 / math.prod(bounded(self.block, (self.n, self.k))))

    def count_row_tiles(self, height: int) -> float:
        """Returns how many tiles of rows there are on average.

        Each group, whose size is nearly normal, starts a new one.
        """
        if self.grouping == "ids":
            return self.m
        if self.groups == 1:
            return count_blocks(self.m, height)
        mean = self.m / self.groups
        spread = math.sqrt(2 * mean * (1 - 1 / self.groups))
        ends = range(height, int(mean + 3 * spread) + 1, height)
        return self.active_groups + self.groups * sum(math.erfc((end + 0.5 - mean) / spread) / 2 for end in ends)

    def apart(self) -> list["Matmul"]:
        """Returns each weight's own product."""
        return [dataclasses.replace(self, weights=(weight,)) for weight in self.weights]

    def sample(self) -> "Matmul":
        """Returns a small product that runs the same code, once it is given the same tiling."""
        m, n = min(1 << (self.m - 1).bit_length(), _SAMPLE_ROWS), min(self.n, _SAMPLE_COLUMNS + self.n % 16)
        if self.block[1] == MX[1]:  # The proof needs rows whose scales are powers of two, and a tile of others.
            n = _SAMPLE_COLUMNS + self.n % 16
        strides, grid = (1, n) if self.weight.strides[1] != 1 else (self.k, 1), grid_shape((n, self.k), self.block)
        weight = self.weight._replace(n=n, strides=strides, scale_strides=(grid[1], 1))
        if self.grouping:
            weight = weight._replace(group_stride=n * self.k, scale_group_stride=math.prod(grid))
        batch_shape, groups = (m, 1) if self.grouping == "ids" else (m,), min(self.groups, _SAMPLE_GROUPS)
        return dataclasses.replace(self, batch_shape=batch_shape, weights=(weight,), groups=groups)


def describe_matmul(specs: Any) -> Matmul:
    """Checks the specs of Operands. Kernels take raw addresses, so nothing after this would notice a mismatch."""
    x, weights, biases, input_scale, offsets, ids, dtype, options, is_transient = specs
    is_fp8 = type(x) is Quantized
    x, x_scale, dtype = (x.qdata, x.scale, dtype) if is_fp8 else (x, None, x.dtype)
    grouping, block, device = "offsets" if offsets else "ids" if ids else None, weights[0].block, x.device

    def expect(name: str, found: TensorSpec | None, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if found and (found.shape, found.dtype, found.device) != (shape, dtype, device):
            actual = f"{list(found.shape)} of {found.dtype} on {found.device}"
            raise RuntimeError(f"{name} must be {list(shape)} of {dtype} on {device}, but is {actual}")

    if dtype not in DENSE_DTYPES:
        raise RuntimeError(f"an fp8 weight multiplies floating-point input, not {dtype}")
    if options.activations not in ACTIVATION_MODES:
        raise RuntimeError(f"activations must be one of {ACTIVATION_MODES}, not {options.activations!r}")
    layouts = []
    for (qdata, scale, _), bias in zip(weights, biases, strict=True):
        *stack, n, k = qdata.shape
        format_of(qdata.dtype)
        if len(stack) != bool(grouping) or (grouping and len(x.shape) != 2):
            raise RuntimeError(f"input {list(x.shape)} cannot be multiplied by a weight {[*stack, n, k]} in this way")
        if not x.shape or x.shape[-1] != k:
            raise RuntimeError(f"input {list(x.shape)} cannot be multiplied by a weight that takes {k} features")
        if qdata.device != device:
            raise RuntimeError(f"the input is on {device} but the weight is on {qdata.device}")
        expect("scale", scale, grid_shape(qdata.shape, block), torch.float32)
        expect("bias", bias, (*stack, n), dtype)
        layout = n, qdata.dtype, qdata.strides[-2:], qdata.is_aligned, scale.strides[-2:], bias is not None
        layouts.append(WeightLayout(*layout, *qdata.strides[:-2], *scale.strides[:-2]))
    if bool(input_scale) != (options.activations == "static"):
        needed = "absent" if input_scale else f"{[*stack, 1, 1]} of torch.float32 on {device}, but is absent"
        raise RuntimeError(f"input_scale must be {needed} with activations={options.activations!r}")
    expect("input_scale", input_scale, (*stack, 1, 1), torch.float32)
    expect("x_scale", x_scale, grid_shape((math.prod(x.shape[:-1]), k), (1, block[1])), torch.float32)
    expect("offsets", offsets, tuple(stack), torch.int32)
    expect("ids", ids, ids and (x.shape[0], ids.shape[-1]), torch.int64)
    return Matmul(
        device=device,
        batch_shape=tuple(ids.shape if ids else x.shape[:-1]),
        k=k,
        dtype=dtype,
        weights=tuple(layouts),
        block=block,
        activations=options.activations,
        fast_accumulation=options.fast_accumulation,
        activation_cap=math.inf if options.activation_cap is None else options.activation_cap,
        x_is_fp8=x_scale is not None,
        groups=math.prod(stack),
        grouping=grouping,
        is_transient=is_transient,
    )
