"""dequantize.cu."""

import torch
from torch import Tensor

from float8.kernels.kernel import Kernel, bounded
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import prepared_launch
from float8.kernels.runtime.device import describe
from float8.recipe import Block, count_blocks

_THREADS, _ROWS = 128, 4


def refusal(qdata: Tensor, dtype: torch.dtype) -> str | None:
    if reason := compiler.refusal(describe(qdata.device), dtype):
        return reason
    if qdata.numel() == 0 or qdata.stride(1) != 1:
        return "needs rows that are contiguous and not empty"
    return "takes under 2^31 rows and columns" if max(qdata.shape) >= 2**31 else None


def variant(dense: torch.dtype, fp8: torch.dtype, aligned: bool) -> compiler.Variant:
    return compiler.variant("dequantize", DENSE=dense, FP8=fp8, ALIGNED=aligned)


def dequantize(qdata: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    rows, columns = qdata.shape
    block = bounded(block, qdata.shape)
    aligned = (qdata.data_ptr() | qdata.stride(0) | columns | block[1]) % 8 == 0
    blocks = count_blocks(rows, _ROWS) * count_blocks(columns, 8 * _THREADS)
    launch = prepared_launch(variant(dtype, qdata.dtype, aligned), describe(qdata.device), blocks, _THREADS)
    out = qdata.new_empty((rows, columns), dtype=dtype)
    addresses = {"codes": qdata.data_ptr(), "scale": scale.data_ptr(), "out": out.data_ptr()}
    sizes = {"rows": rows, "columns": columns, "block_rows": block[0], "block_columns": block[1]}
    strides = {"scale_row_stride": scale.stride(0), "scale_column_stride": scale.stride(1)}
    launch(compiler.struct_of("dequantize.cu").pack(**addresses, **sizes, **strides, codes_stride=qdata.stride(0)))
    return out


KERNEL = Kernel("cuda_dequantize", refusal, dequantize)
