"""A product `x @ weight.T + bias`: its tensors, and the description from which a kernel is chosen and planned."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels.runtime.device import Device, describe
from float8.quantized import Quantized
from float8.recipe import ACTIVATION_MODES, DENSE_DTYPES, Block, count_blocks, format_of, grid_shape


class MatmulOptions(NamedTuple):
    """A recipe's fields by these names, in the order of the operators' last arguments."""

    activations: str = "none"
    fast_accumulation: bool = False
    activation_cap: float | None = None


class Operands(NamedTuple):
    """All but the weights are contiguous, and x starts on a 16-byte boundary."""

    x: Any  # a Tensor [..., k], or Quantized [..., k] with a grid over its m rows
    weights: tuple[Quantized, ...]  # each [n, k], or [groups, n, k]. They have the same block
    biases: tuple[Tensor | None, ...] = (None,)  # each [n], or [groups, n]
    input_scale: Tensor | None = None  # for static activations: [1, 1], or [groups, 1, 1]
    # Stacked experts need one of these two. A row that no expert takes gives zeros.
    offsets: Tensor | None = None  # int32 [groups]: where each expert's rows of x end
    ids: Tensor | None = None  # int64 [rows of x, choices]: the experts of each row. The result is [rows, choices, n]
    dtype: torch.dtype | None = None  # of the results, if x is Quantized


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
    """Operands and MatmulOptions, without their data."""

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

    @property
    def has_block_scales(self) -> bool:
        """Whether the scale changes along k."""
        return count_blocks(self.k, self.block[1]) > 1

    @functools.cached_property
    def active_groups(self) -> float:
        """How many experts have rows, if each row draws one at random."""
        return self.groups * (1 - (1 - 1 / max(self.groups, 1)) ** self.m)

    @property
    def rows_per_group(self) -> float:
        return self.m / max(self.active_groups, 1)

    def count_row_tiles(self, height: int) -> float:
        """The same for tiles of rows, since each group starts a new one. A group's size is then nearly normal."""
        if self.grouping == "ids":
            return self.m
        if self.groups == 1:
            return count_blocks(self.m, height)
        mean = self.m / self.groups
        spread = math.sqrt(2 * mean * (1 - 1 / self.groups))
        ends = range(height, int(mean + 3 * spread) + 1, height)
        return self.active_groups + self.groups * sum(math.erfc((end + 0.5 - mean) / spread) / 2 for end in ends)

    def apart(self) -> list["Matmul"]:
        """Each weight's own product."""
        return [dataclasses.replace(self, weights=(weight,)) for weight in self.weights]


def signature(operands: Operands) -> tuple:
    """The arguments of `describe_matmul`, as plain tuples: this runs on every call of an operator."""

    def type_of(tensor: Tensor | None) -> tuple | None:
        return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)

    x, weights, biases, input_scale, offsets, ids, dtype = operands
    x_type, x_scale = ((x.qdata.shape, dtype, x.qdata.device), x.scale) if type(x) is Quantized else (type_of(x), None)
    layouts = [
        (type_of(qdata), qdata.stride(), qdata.data_ptr() % 16 == 0, type_of(scale), scale.stride(), type_of(bias))
        for (qdata, scale, _), bias in zip(weights, biases, strict=True)
    ]
    others = type_of(input_scale), type_of(offsets), type_of(ids)
    return x_type, type_of(x_scale), tuple(layouts), weights[0].block, *others


def describe_matmul(
    x: tuple,
    x_scale: Any,
    weights: tuple,
    block: Block,
    input_scale: Any,
    offsets: Any,
    ids: Any,
    options: MatmulOptions,
) -> Matmul:
    """Checks a `signature`. Kernels take raw addresses, so nothing after this would notice a mismatch."""
    x_shape, dtype, device = x
    grouping = "offsets" if offsets else "ids" if ids else None
    if dtype not in DENSE_DTYPES:
        raise RuntimeError(f"an fp8 weight multiplies floating-point input, not {dtype}")
    if options.activations not in ACTIVATION_MODES:
        raise RuntimeError(f"activations must be one of {ACTIVATION_MODES}, not {options.activations!r}")
    layouts = []
    for weight, strides, is_aligned, scale, scale_strides, bias in weights:
        (*stack, n, k), weight_dtype, weight_device = weight
        format_of(weight_dtype)
        if len(stack) != bool(grouping) or (grouping and len(x_shape) != 2):
            raise RuntimeError(f"input {list(x_shape)} cannot be multiplied by a weight {[*stack, n, k]} in this way")
        if not x_shape or x_shape[-1] != k:
            raise RuntimeError(f"input {list(x_shape)} cannot be multiplied by a weight that takes {k} features")
        if weight_device != device:
            raise RuntimeError(f"the input is on {device} but the weight is on {weight_device}")
        _expect("scale", scale, (grid_shape((*stack, n, k), block), torch.float32, device))
        _expect("bias", bias, bias and ((*stack, n), dtype, device))
        layout = n, weight_dtype, strides[-2:], is_aligned, scale_strides[-2:], bias is not None
        layouts.append(WeightLayout(*layout, *strides[:-2], *scale_strides[:-2]))
    is_static = options.activations == "static"
    _expect("input_scale", input_scale, ((*stack, 1, 1), torch.float32, device) if is_static else None)
    _expect("x_scale", x_scale, x_scale and (grid_shape((math.prod(x_shape[:-1]), k), (1, block[1])), *scale[1:]))
    _expect("offsets", offsets, offsets and (tuple(stack), torch.int32, device))
    _expect("ids", ids, ids and ((x_shape[0], ids[0][-1]), torch.int64, device))
    return Matmul(
        device=describe(device),
        batch_shape=tuple(ids[0] if ids else x_shape[:-1]),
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
    )


def matmul_of(operands: Operands, options: MatmulOptions) -> Matmul:
    return describe_matmul(*signature(operands), options)  # type: ignore[call-arg]


def _expect(name: str, found: tuple | None, wanted: tuple | None) -> None:
    def spell(tensor: tuple | None) -> str:
        return "absent" if tensor is None else "{} of {} on {}".format(list(tensor[0]), *tensor[1:])

    if found != wanted:
        raise RuntimeError(f"{name} must be {spell(wanted)}, but is {spell(found)}")
