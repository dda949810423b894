"""Launches dequantize.cu."""

from torch import Tensor

from float8.kernels.casts.problems import Dequantize
from float8.kernels.kernel import Kernel, Run, bounded
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.recipe import count_blocks

_THREADS, _ROWS = 128, 4


def refusal(p: Dequantize) -> str | None:
    if reason := compiler.refusal(p.qdata.device, p.dtype):
        return reason
    if p.qdata.numel() == 0 or p.qdata.strides[1] != 1:
        return "needs rows that are contiguous and not empty"
    return "takes under 2^31 rows and columns" if max(p.qdata.shape) >= 2**31 else None


def plan(p: Dequantize) -> Run:
    (rows, columns), (stride, _), fp8, device, is_aligned = p.qdata
    block = bounded(p.block, (rows, columns))
    is_aligned = is_aligned and (stride | columns | block[1]) % 8 == 0
    variant = compiler.variant("dequantize", DENSE=p.dtype, FP8=fp8, ALIGNED=is_aligned)
    launch = Launch(variant, device, count_blocks(rows, _ROWS) * count_blocks(columns, 8 * _THREADS), _THREADS)
    sizes = {"rows": rows, "columns": columns, "block_rows": block[0], "block_columns": block[1]}
    strides = {
        "codes_stride": stride,
        "scale_row_stride": p.scale.strides[0],
        "scale_column_stride": p.scale.strides[1],
    }
    pack = compiler.struct_of("dequantize.cu").packer(**sizes, **strides)
    allocate = allocator(device, (rows, columns), p.dtype)

    def run(call: Dequantize) -> Tensor:
        out = allocate()
        launch(pack(codes=call.qdata.data_ptr(), scale=call.scale.data_ptr(), out=out.data_ptr()))
        return out

    return run


KERNEL = Kernel("cuda_dequantize", refusal, plan)
