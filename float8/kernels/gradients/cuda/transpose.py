"""Launches transpose.cu."""

import torch
from torch import Tensor

from float8.kernels.gradients.cuda.limits import address, count_tiles, layout_refusal, size_refusal
from float8.kernels.gradients.problems import Transpose
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.reference.gradients import nonzero_bits

_THREADS, _TILE = 128, (128, 256)


def refusal(p: Transpose) -> str | None:
    if reason := compiler.refusal(p.qdata.device) or size_refusal(p.qdata) or layout_refusal(p.row_scale):
        return reason
    *outer_strides, column_stride = p.qdata.strides
    if column_stride != 1 or not p.qdata.is_aligned or any(size % 16 for size in (*p.qdata.shape[-2:], *outer_strides)):
        return "needs sizes that are multiples of 16, and contiguous rows that start on 16-byte boundaries"
    return None


def plan(p: Transpose) -> Run:
    (*stack, rows, columns), strides, dtype, device, _ = p.qdata
    launch = Launch(compiler.variant("transpose"), device, count_tiles(p.qdata, _TILE), _THREADS)
    pack = compiler.struct_of("transpose.cu").packer(
        row_stride=strides[-2],
        matrix_stride=strides[0] if stack else 0,
        rows=rows,
        columns=columns,
        nonzero_bits=nonzero_bits(dtype),
    )
    new_target = allocator(device, (*stack, columns, rows), dtype)
    new_factors = allocator(device, (*stack, rows), torch.float32)

    def run(call: Transpose) -> tuple[Tensor, Tensor | None]:
        target, factors = new_target(), None if call.row_scale is None else new_factors()
        arguments = pack(
            source=call.qdata.data_ptr(),
            row_scale=address(call.row_scale),
            target=target.data_ptr(),
            factors=address(factors),
        )
        launch(arguments)
        return target, factors

    return run


KERNEL = Kernel("cuda_transpose", refusal, plan)
