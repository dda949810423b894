"""Launches the two passes of a merge: grow_scales.cu and merge_lora.cu."""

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

_THREADS = 128
_LARGEST_SIZE = 2**30
_MOST_ADAPTERS = 64


@functools.cache
def _arguments(adapter_count: int) -> struct.Struct:
    return struct.Struct("5P q 4I" + "2P i f" * adapter_count)


def refusal(qdata: Tensor, adapters: Sequence[Adapter]) -> str | None:
    if reason := compiler.refusal(describe(qdata.device)):
        return reason
    if qdata.numel() == 0 or max(qdata.shape) > _LARGEST_SIZE:
        return "takes between 1 and 2^30 rows and columns"
    return None if 0 < len(adapters) <= _MOST_ADAPTERS else f"takes between 1 and {_MOST_ADAPTERS} adapters"


def _own_rows(several: bool, is_aligned: bool) -> int:
    """As many as a thread's registers hold."""
    return 8 if is_aligned and not several else 4


def variants(
    dense: torch.dtype, fp8: torch.dtype, block: Block, several: bool, is_aligned: bool
) -> tuple[compiler.Variant, compiler.Variant]:
    """The two passes."""
    block_rows, block_columns = (min(size or _LARGEST_SIZE, _LARGEST_SIZE) for size in block)
    shared: dict[str, int | torch.dtype] = {"DENSE": dense, "FP8": fp8, "ALIGNED": is_aligned}
    shared |= {"BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": block_columns}
    rounding = compiler.variant("merge_lora", **shared, OWN_ROWS=_own_rows(several, is_aligned), SEVERAL=several)
    return compiler.variant("grow_scales", **shared), rounding


def merge_lora(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    rows, columns = qdata.shape
    dtypes = {factor.dtype for adapter in adapters for factor in adapter[:2]}
    dense = dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32
    adapters = [(up.to(dense).contiguous(), aligned(down.to(dense)), strength) for up, down, strength in adapters]
    qdata, scale = aligned(qdata), scale.contiguous()
    new_qdata, new_scale = torch.empty_like(qdata), scale.clone()

    fields: list[float] = [tensor.data_ptr() for tensor in (qdata, scale, new_qdata, new_scale, seed)]
    fields += [first_index, rows, columns, scale.shape[1], len(adapters)]
    for up, down, strength in adapters:
        fields += [up.data_ptr(), down.data_ptr(), len(down), strength]
    several, is_aligned = len(adapters) > 1, (columns | block[1] | first_index) % 8 == 0
    tiles = (32, 1024), (8 * _own_rows(several, is_aligned), 128)
    for kernel, tile in zip(variants(dense, qdata.dtype, block, several, is_aligned), tiles, strict=True):
        blocks = count_blocks(rows, tile[0]) * count_blocks(columns, tile[1])
        prepared_launch(kernel, describe(qdata.device), _arguments(len(adapters)), blocks, _THREADS)(*fields)
    return new_qdata, new_scale


ENTRY = Entry("cuda_merge_lora", refusal, merge_lora)
