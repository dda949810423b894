"""sort_by_expert.cu, scatter_rows.cu, activate.cu and weighted_sum.cu: the steps around a mixture's products."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8.kernels.kernel import Kernel
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator, prepared_launch
from float8.kernels.runtime.device import Device, describe
from float8.recipe import count_blocks
from float8.routing import Activation

_THREADS = 128
_MOST_CHOICES = 32  # a thread holds a vector of each


def _launch(name: str, handle: torch.device, vectors: int, **macros: Any) -> Launch:
    """With a thread for each vector."""
    return prepared_launch(
        compiler.variant(name, **macros), describe(handle), count_blocks(vectors, _THREADS), _THREADS
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _size_refusal(tensor: Tensor, top_k: int = 1) -> str | None:
    fits = tensor.numel() and len(tensor) * top_k <= 2**30 and 0 < top_k <= _MOST_CHOICES
    reason = None if fits else f"takes between 1 and 2^30 rows, and at most {_MOST_CHOICES} for each token"
    return compiler.refusal(describe(tensor.device)) or reason


def _rows_refusal(x: Tensor, columns: int, top_k: int = 1) -> str | None:
    fits = x.dtype in (torch.bfloat16, torch.float16) and columns % 8 == 0
    return _size_refusal(x, top_k) or (None if fits else "takes rows of bfloat16 or float16, in eights")


def sorting_launch(device: Device, count: int, experts: int) -> tuple[compiler.Variant, Device, int, int]:
    """The arguments of its Launch."""
    threads = 256 if count <= 2048 else 1024
    return compiler.variant("sort_by_expert", THREADS=threads), device, experts + 1, threads


@functools.lru_cache(maxsize=4096)
def _plan_sort(handle: torch.device, shape: torch.Size, experts: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    device, count = describe(handle), shape.numel()
    launch = Launch(*sorting_launch(device, count, experts))
    pack = compiler.struct_of("sort_by_expert.cu").packer(choices=0, counters=0, count=count, experts=experts)
    new_positions, new_offsets = (allocator(device, tuple(each), torch.int32) for each in (shape, [experts]))

    def run(ids: Tensor) -> tuple[Tensor, Tensor]:
        positions, offsets = new_positions(), new_offsets()
        launch(pack(ids=ids.data_ptr(), positions=positions.data_ptr(), offsets=offsets.data_ptr()))
        return positions, offsets

    return run


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    return _plan_sort(ids.device, ids.shape, experts)(ids)


def _scatter_refusal(x: Tensor, scale: Tensor | None, positions: Tensor) -> str | None:
    vectors, rest = divmod(x.shape[1] * x.itemsize, 16)
    fits = not rest and (scale is None or scale.shape[1] <= vectors)
    return _size_refusal(x, positions.shape[1]) or (None if fits else "needs rows, and groups, of 16 bytes at a time")


def scatter_rows(x: Tensor, scale: Tensor | None, positions: Tensor) -> tuple[Tensor, Tensor | None]:
    (tokens, top_k), vectors = positions.shape, x.shape[1] * x.itemsize // 16
    out = x.new_empty(tokens * top_k, x.shape[1])
    out_scale = None if scale is None else scale.new_empty(scale.shape[1], tokens * top_k).T
    row_stride, column_stride = (0, 0) if scale is None else scale.stride()
    arguments = compiler.struct_of("scatter_rows.cu").pack(
        x=x.data_ptr(),
        scale=_address(scale),
        positions=positions.data_ptr(),
        out=out.data_ptr(),
        out_scale=_address(out_scale),
        scale_row_stride=row_stride,
        scale_column_stride=column_stride,
        tokens=tokens,
        row_vectors=vectors,
        scale_columns=0 if scale is None else scale.shape[1],
    )
    _launch("scatter_rows", x.device, tokens * vectors, TOP_K=top_k)(arguments)
    return out, out_scale


@functools.lru_cache(maxsize=4096)
def _plan_activate(handle: torch.device, shape: torch.Size, dtype: torch.dtype, activation: Activation) -> Callable:
    rows, columns = shape[0], shape[1] >> activation.gated
    vectors, macros = rows * columns // 8, {"ACTIVATION": activation.function, "GATED": activation.gated}
    launch = _launch("activate", handle, vectors, DENSE=dtype, **macros)
    pack = compiler.struct_of("activate.cu").packer(vectors=vectors, columns=columns)
    allocate = allocator(describe(handle), (rows, columns), dtype)

    def run(x: Tensor) -> Tensor:
        out = allocate()
        launch(pack(x=x.data_ptr(), out=out.data_ptr()))
        return out

    return run


def activate(x: Tensor, activation: Activation) -> Tensor:
    return _plan_activate(x.device, x.shape, x.dtype, activation)(x)


def _sum_refusal(x: Tensor, weights: Tensor, positions: Tensor | None) -> str | None:
    return _rows_refusal(x, x.shape[1], weights.shape[1]) or compiler.refusal(describe(x.device), weights.dtype)


@functools.lru_cache(maxsize=4096)
def _plan_sum(
    handle: torch.device, columns: int, dtype: torch.dtype, weight_shape: torch.Size, weight_dtype: torch.dtype
) -> Callable:
    tokens, top_k = weight_shape
    launch = _launch("weighted_sum", handle, tokens * columns // 8, DENSE=dtype, WEIGHTS=weight_dtype, TOP_K=top_k)
    pack = compiler.struct_of("weighted_sum.cu").packer(tokens=tokens, columns=columns)
    allocate = allocator(describe(handle), (tokens, columns), dtype)

    def run(x: Tensor, weights: Tensor, positions: Tensor | None) -> Tensor:
        out = allocate()
        launch(pack(x=x.data_ptr(), weights=weights.data_ptr(), positions=_address(positions), out=out.data_ptr()))
        return out

    return run


def weighted_sum(x: Tensor, weights: Tensor, positions: Tensor | None) -> Tensor:
    return _plan_sum(x.device, x.shape[1], x.dtype, weights.shape, weights.dtype)(x, weights, positions)


SORT_BY_EXPERT = Kernel("cuda_sort_by_expert", lambda ids, _: _size_refusal(ids, ids.shape[1]), sort_by_expert)
SCATTER_ROWS = Kernel("cuda_scatter_rows", _scatter_refusal, scatter_rows)
ACTIVATE = Kernel(
    "cuda_activate", lambda x, activation: _rows_refusal(x, x.shape[1] >> activation.gated), activate, is_exact=False
)
WEIGHTED_SUM = Kernel("cuda_weighted_sum", _sum_refusal, weighted_sum)
