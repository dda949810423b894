"""The products that `float8 check --speed` times. Between them they depend on every constant of the cost model."""

import itertools
from collections.abc import Iterator

import torch

from float8.contract.case import BF16, BLOCK, E4M3, FP16, FP32, ROW, TENSOR
from float8.contract.survey import SpeedCase
from float8.kernels.gemm.mxfp8 import MX
from float8.kernels.gemm.problem import MatmulOptions, Operands
from float8.kernels.registry import Operation
from float8.kernels.runtime.cuda.compiler import OLDEST_CAPABILITY
from float8.kernels.runtime.device import Device
from float8.kernels.specs import TensorSpec
from float8.recipe import WHOLE, Block, Quantized, grid_shape

SHAPES = [(4096, 4096), (14336, 4096), (1024, 8192)]  # N x K
_GPU_ROWS, _CPU_ROWS = (1, 16, 64, 128, 512, 4096), (1, 16, 128)
_EXPERTS = 32, 1536, 2048
_SCALES = {ROW: "rows", BLOCK: "blocks", MX: "MXFP8", TENSOR: "one scale"}


def weight_spec(like: TensorSpec, block: Block, *shape: int, is_transposed: bool = False) -> Quantized:
    specs = [like.new(*shape, dtype=E4M3), like.new(*grid_shape(shape, block), dtype=FP32)]
    if is_transposed:
        specs = [each._replace(strides=(1, each.shape[0])) for each in specs]
    return Quantized._make((*specs, block))


def _completed(call: Operands) -> Operands:
    (qdata, scale, block), generator = call.weights[0], torch.Generator().manual_seed(0)
    if block == MX:
        scale.view(torch.int32).bitwise_and_(0x7F800000)  # This leaves powers of two.
    if call.input_scale is not None:
        call.input_scale.fill_(1 / 448)
    if call.offsets is not None:
        owners = torch.randint(len(qdata), (len(call.x),), generator=generator)
        call.offsets.copy_(owners.bincount(minlength=len(qdata)).cumsum(0))
    return call


def speed_cases(operation: Operation, device: Device) -> Iterator[SpeedCase]:
    like = TensorSpec((), (), FP16 if 0 < device.capability < 80 else BF16, device)

    def case(m: int, shape: tuple[int, ...], block: Block, activations: str = "auto") -> SpeedCase:
        *stack, n, k = shape
        specs = Operands(
            like.new(m, k),
            (weight_spec(like, block, *shape),),
            input_scale=like.new(1, 1, dtype=FP32) if activations == "static" else None,
            offsets=like.new(*stack, dtype=torch.int32) if stack else None,
            options=MatmulOptions(activations),
        )
        experts = f", {stack[0]} experts" if stack else ""
        return SpeedCase(f"{m} x {n} x {k}, {_SCALES[block]}, {activations}{experts}", specs, _completed)

    if device.capability < OLDEST_CAPABILITY:  # It has few kernels to choose from, and no cost model.
        yield from (case(m, SHAPES[0], ROW) for m in _CPU_ROWS)
        return
    yield from itertools.starmap(case, itertools.product(_GPU_ROWS, SHAPES, (ROW, BLOCK)))
    yield from (case(m, SHAPES[0], MX) for m in _GPU_ROWS)
    for m in _GPU_ROWS[0], _GPU_ROWS[-1]:
        yield case(m, SHAPES[0], MX, "dynamic")
        yield case(m, SHAPES[0], TENSOR, "static")
    for m in 256, 4096:
        yield case(m, _EXPERTS, ROW)
        n, k = SHAPES[0]
        specs = Operands(like.new(m, k), (weight_spec(like, (WHOLE, 1), n, k, is_transposed=True),))
        yield SpeedCase(f"{m} x {n} x {k}, a gradient", specs)
