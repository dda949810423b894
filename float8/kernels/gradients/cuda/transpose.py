"""Launches transpose.cu."""

from torch import Tensor

from float8.kernels.gradients.cuda.limits import count_tiles, size_refusal
from float8.kernels.gradients.problems import Transpose
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator

_THREADS, _TILE = 128, (128, 256)


def refusal(p: Transpose) -> str | None:
    if reason := compiler.refusal(p.qdata.device) or size_refusal(p.qdata):
        return reason
    *outer_strides, column_stride = p.qdata.strides
    if column_stride != 1 or not p.qdata.is_aligned or any(size % 16 for size in (*p.qdata.shape[-2:], *outer_strides)):
        return "needs sizes that are multiples of 16, and contiguous rows that start on 16-byte boundaries"
    return None


def plan(p: Transpose) -> Run:
    (*stack, rows, columns), strides, dtype, device, _ = p.qdata
    launch = Launch(compiler.variant("transpose"), device, count_tiles(p.qdata, _TILE), _THREADS)
    pack = compiler.struct_of("transpose.cu").packer(
        row_stride=strides[-2], matrix_stride=strides[0] if stack else 0, rows=rows, columns=columns
    )
    allocate = allocator(device, (*stack, columns, rows), dtype)

    def run(call: Transpose) -> Tensor:
        target = allocate()
        launch(pack(source=call.qdata.data_ptr(), target=target.data_ptr()))
        return target

    return run


KERNEL = Kernel("cuda_transpose", refusal, plan, proves_itself="always")
