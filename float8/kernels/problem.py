"""A product `x @ weight.T + bias`: its tensors, and the description from which a kernel is chosen and planned."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels.device import Device, describe
from float8.quantized import Quantized
from float8.recipe import ACTIVATION_MODES, DENSE_DTYPES, Block, count_blocks, format_of, grid_shape


class Options(NamedTuple):
    """A recipe's fields by these names, in the order of the operators' last arguments."""

    activations: str = "none"
    fast_accumulation: bool = False
    activation_cap: float | None = None


class Operands(NamedTuple):
    """x and the biases are contiguous, and x starts on a 16-byte boundary."""

    x: Any  # a Tensor [..., k], or Quantized [..., k] with a grid over its m rows
    weights: tuple[Quantized, ...]  # each [n, k], or [groups, n, k]. They have the same block
    biases: tuple[Tensor | None, ...] = (None,)
    input_scale: Tensor | None = None  # for static activations: [1, 1], or [groups, 1, 1]
    offsets: Tensor | None = None  # for groups: where each one's rows of x end


# Gives a new tensor for each weight, which is no view.
Multiply = Callable[[Operands], list[Tensor]]


class WeightLayout(NamedTuple):
    n: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    is_aligned: bool  # it starts on a 16-byte boundary
    scale_strides: tuple[int, ...]
    has_bias: bool


@dataclasses.dataclass(frozen=True)
class Matmul:
    """Operands and Options, without their data."""

    device: Device
    batch_shape: tuple[int, ...]  # x's leading dimensions, which hold its m rows
    k: int
    dtype: torch.dtype  # of the biases, the results, and x unless that is fp8
    weights: tuple[WeightLayout, ...]  # several are siblings, such as attention's q, k and v
    block: Block
    activations: str
    fast_accumulation: bool = False
    activation_cap: float = math.inf
    x_is_fp8: bool = False
    groups: int | None = None  # the number of stacked experts, each with its own rows of x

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

    def apart(self) -> list["Matmul"]:
        """Each weight's own product."""
        return [dataclasses.replace(self, weights=(weight,)) for weight in self.weights]


def signature(operands: Operands) -> tuple:
    """The arguments of `describe_matmul`, as plain tuples: this runs on every call of an operator."""

    def type_of(tensor: Tensor | None) -> tuple | None:
        return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)

    x, weights, biases, input_scale, offsets = operands
    x, x_scale = (x.qdata, x.scale) if type(x) is Quantized else (x, None)
    layouts = [
        (type_of(qdata), qdata.stride(), qdata.data_ptr() % 16 == 0, type_of(scale), scale.stride(), type_of(bias))
        for (qdata, scale, _), bias in zip(weights, biases, strict=True)
    ]
    return type_of(x), type_of(x_scale), tuple(layouts), weights[0].block, type_of(input_scale), type_of(offsets)


def describe_matmul(
    x: tuple, x_scale: Any, weights: tuple, block: Block, input_scale: Any, offsets: Any, options: Options
) -> Matmul:
    """Checks a `signature`. Kernels take raw addresses, so nothing after this would notice a mismatch."""
    x_shape, dtype, device = x
    dtype = torch.bfloat16 if x_scale else dtype  # compiled code quantizes no other x ahead of its product
    groups = tuple(offsets[0]) if offsets else ()
    if dtype not in DENSE_DTYPES:
        raise RuntimeError(f"an fp8 weight multiplies floating-point input, not {dtype}")
    if options.activations not in ACTIVATION_MODES:
        raise RuntimeError(f"activations must be one of {ACTIVATION_MODES}, not {options.activations!r}")
    layouts = []
    for weight, strides, is_aligned, scale, scale_strides, bias in weights:
        (*_, n, k), weight_dtype, weight_device = weight
        format_of(weight_dtype)
        if not x_shape or x_shape[-1] != k:
            raise RuntimeError(f"input {list(x_shape)} cannot be multiplied by a weight that takes {k} features")
        if weight_device != device:
            raise RuntimeError(f"the input is on {device} but the weight is on {weight_device}")
        _expect("the weight", weight, ((*groups, n, k), weight_dtype, device))
        _expect("scale", scale, (grid_shape((*groups, n, k), block), torch.float32, device))
        _expect("bias", bias, bias and ((n,), dtype, device))
        layouts.append(WeightLayout(n, weight_dtype, strides, is_aligned, scale_strides, bias is not None))
    is_static = options.activations == "static"
    _expect("input_scale", input_scale, ((*groups, 1, 1), torch.float32, device) if is_static else None)
    _expect("x_scale", x_scale, x_scale and (grid_shape((math.prod(x_shape[:-1]), k), (1, block[1])), *scale[1:]))
    return Matmul(
        device=describe(device),
        batch_shape=tuple(x_shape[:-1]),
        k=k,
        dtype=dtype,
        weights=tuple(layouts),
        block=block,
        activations=options.activations,
        fast_accumulation=options.fast_accumulation,
        activation_cap=math.inf if options.activation_cap is None else options.activation_cap,
        x_is_fp8=x_scale is not None,
        groups=groups[0] if groups else None,
    )


def matmul_of(operands: Operands, options: Options) -> Matmul:
    return describe_matmul(*signature(operands), options)  # type: ignore[call-arg]


def _expect(name: str, found: tuple | None, wanted: tuple | None) -> None:
    def spell(tensor: tuple | None) -> str:
        return "absent" if tensor is None else "{} of {} on {}".format(list(tensor[0]), *tensor[1:])

    if found != wanted:
        raise RuntimeError(f"{name} must be {spell(wanted)}, but is {spell(found)}")
