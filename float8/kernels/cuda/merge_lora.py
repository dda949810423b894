"""Launches the two passes of merge_lora.cu."""

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from float8.kernels.cuda import compiler
from float8.kernels.cuda.runtime import prepared_launch
from float8.kernels.entry import Entry, aligned, describe
from float8.recipe import Block, count_blocks
from float8.reference import Adapter

_THREADS, _ROWS, _COLUMNS = 256, 64, 128
_MOST_ADAPTERS = 64


@functools.cache
def _arguments(adapter_count: int) -> struct.Struct:
    return struct.Struct("6P q 6I" + "2P i f" * adapter_count)


def refusal(qdata: Tensor, adapters: Sequence[Adapter]) -> str | None:
    if reason := compiler.refusal(describe(qdata.device)):
        return reason
    if qdata.numel() == 0 or max(qdata.shape) > 2**30:
        return "takes between 1 and 2^30 rows and columns"
    return f"takes at most {_MOST_ADAPTERS} adapters" if len(adapters) > _MOST_ADAPTERS else None


def variant(dense: torch.dtype, fp8: torch.dtype, finds_amax: bool, is_aligned: bool) -> compiler.Variant:
    return compiler.variant("merge_lora", DENSE=dense, FP8=fp8, FINDS_AMAX=finds_amax, ALIGNED=is_aligned)


def merge_lora(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    rows, columns = qdata.shape
    block = (min(block[0] or rows, rows), min(block[1] or columns, columns))
    dtypes = {factor.dtype for adapter in adapters for factor in adapter[:2]}
    dense = dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32
    adapters = [(up.to(dense).contiguous(), aligned(down.to(dense)), strength) for up, down, strength in adapters]
    qdata, scale = aligned(qdata), scale.contiguous()
    amax, new_qdata, new_scale = torch.zeros_like(scale), torch.empty_like(qdata), torch.empty_like(scale)

    fields: list[float] = [tensor.data_ptr() for tensor in (qdata, scale, amax, new_qdata, new_scale, seed)]
    fields += [first_index, rows, columns, *block, scale.shape[1], len(adapters)]
    for up, down, strength in adapters:
        fields += [up.data_ptr(), down.data_ptr(), len(down), strength]
    blocks = count_blocks(rows, _ROWS) * count_blocks(columns, _COLUMNS)
    for finds_amax in (True, False):
        kernel = variant(dense, qdata.dtype, finds_amax, (columns | block[1] | first_index) % 8 == 0)
        prepared_launch(kernel, describe(qdata.device), _arguments(len(adapters)), blocks, _THREADS)(*fields)
    return new_qdata, new_scale


ENTRY = Entry("cuda_merge_lora", refusal, merge_lora)
