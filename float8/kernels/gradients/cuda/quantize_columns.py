"""Launches find_amax.cu and then quantize_columns.cu. Each reads x once, for both of its layouts."""

import math

import torch

from float8.kernels.gradients.cuda.limits import address, count_tiles, has_whole_vectors, layout_refusal, size_refusal
from float8.kernels.gradients.problems import QuantizeColumns
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.reference.gradients import SUM_STEP, CastColumns, padded_length

_THREADS, _AMAX_TILE, _CAST_TILE = 256, (128, 256), (SUM_STEP, 128)


def refusal(p: QuantizeColumns) -> str | None:
    return compiler.refusal(p.x.device, p.x.dtype) or size_refusal(p.x) or layout_refusal(p.x, p.factors)


def plan(p: QuantizeColumns) -> Run:
    (*stack, rows, columns), device, with_rows = p.x.shape, p.x.device, p.factors is not None
    macros = {"DENSE": p.x.dtype, "FP8": p.dtype, "ALIGNED": has_whole_vectors(p.x, p.factors), "WITH_ROWS": with_rows}
    find_amax = Launch(compiler.variant("find_amax", **macros), device, count_tiles(p.x, _AMAX_TILE), _THREADS)
    cast = Launch(compiler.variant("quantize_columns", **macros), device, count_tiles(p.x, _CAST_TILE), _THREADS)
    pack_amax = compiler.struct_of("find_amax.cu").packer(rows=rows, columns=columns)
    pack_cast = compiler.struct_of("quantize_columns.cu").packer(
        rows=rows, columns=columns, padded_rows=padded_length(rows)
    )
    allocators = [
        allocator(device, (*stack, columns, padded_length(rows)), p.dtype),
        allocator(device, (*stack, columns, 1), torch.float32),
    ]
    if with_rows:
        allocators += [allocator(device, p.x.shape, p.dtype), allocator(device, (*stack, rows, 1), torch.float32)]
    all_columns, all_rows = math.prod(stack) * columns, math.prod(stack) * rows if with_rows else 0

    def run(call: QuantizeColumns) -> CastColumns:
        amax = call.x.new_zeros(all_columns + all_rows, dtype=torch.float32)
        result = CastColumns(*(allocate() for allocate in allocators))
        inputs = {
            "x": call.x.data_ptr(),
            "factors": address(call.factors),
            "column_amax": amax.data_ptr(),
            "row_amax": amax.data_ptr() + amax.itemsize * all_columns,
        }
        find_amax(pack_amax(**inputs))
        arguments = pack_cast(
            **inputs,
            column_codes=result.columns.data_ptr(),
            column_scale=result.column_scale.data_ptr(),
            row_codes=address(result.rows),
            row_scale=address(result.row_scale),
        )
        cast(arguments)
        return result

    return run


KERNEL = Kernel("cuda_quantize_columns", refusal, plan)
