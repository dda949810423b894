"""sort_by_expert.cu, scatter_rows.cu, activate.cu and weighted_sum.cu: the steps around a mixture's products."""

import functools
from typing import Any

import torch
from torch import Tensor

from float8.kernels.cuda import compiler
from float8.kernels.cuda.runtime import Launch
from float8.kernels.device import describe
from float8.kernels.kernel import Kernel
from float8.recipe import count_blocks
from float8.routing import Activation

_THREADS = 128
_MOST_CHOICES = 32  # a thread holds a vector of each


@functools.lru_cache(maxsize=4096)
def _prepared(name: str, device: torch.device, blocks: int, threads: int = _THREADS, **macros: Any) -> Any:
    launch = Launch(compiler.variant(name, **macros), describe(device), blocks, threads)
    pack = compiler.struct_of(f"{name}.cu").packer()
    return lambda **fields: launch(pack(**fields))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _size_refusal(tensor: Tensor, top_k: int = 1) -> str | None:
    fits = tensor.numel() and len(tensor) * top_k <= 2**30 and 0 < top_k <= _MOST_CHOICES
    reason = None if fits else f"takes between 1 and 2^30 rows, and at most {_MOST_CHOICES} for each token"
    return compiler.refusal(describe(tensor.device)) or reason


def _rows_refusal(x: Tensor, columns: int, top_k: int = 1) -> str | None:
    fits = x.dtype in (torch.bfloat16, torch.float16) and columns % 8 == 0
    return _size_refusal(x, top_k) or (None if fits else "takes rows of bfloat16 or float16, in eights")


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    positions, offsets = torch.empty_like(ids, dtype=torch.int32), ids.new_empty(experts, dtype=torch.int32)
    threads = 256 if ids.numel() <= 2048 else 1024
    launch = _prepared("sort_by_expert", ids.device, experts + 1, threads, THREADS=threads)
    addresses = {"ids": ids.data_ptr(), "positions": positions.data_ptr(), "offsets": offsets.data_ptr()}
    launch(**addresses, count=ids.numel(), experts=experts)
    return positions, offsets


def _scatter_refusal(x: Tensor, scale: Tensor | None, positions: Tensor) -> str | None:
    vectors, rest = divmod(x.shape[1] * x.itemsize, 16)
    fits = not rest and (scale is None or scale.shape[1] <= vectors)
    return _size_refusal(x, positions.shape[1]) or (None if fits else "needs rows, and groups, of 16 bytes at a time")


def scatter_rows(x: Tensor, scale: Tensor | None, positions: Tensor) -> tuple[Tensor, Tensor | None]:
    (tokens, top_k), vectors = positions.shape, x.shape[1] * x.itemsize // 16
    out = x.new_empty(tokens * top_k, x.shape[1])
    out_scale = None if scale is None else scale.new_empty(scale.shape[1], tokens * top_k).T
    row_stride, column_stride = (0, 0) if scale is None else scale.stride()
    _prepared("scatter_rows", x.device, count_blocks(tokens * vectors, _THREADS), TOP_K=top_k)(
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
    return out, out_scale


def activate(x: Tensor, activation: Activation) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] >> activation.gated)
    macros = {"DENSE": x.dtype, "ACTIVATION": activation.function, "GATED": activation.gated}
    launch = _prepared("activate", x.device, count_blocks(out.numel() // 8, _THREADS), **macros)
    launch(x=x.data_ptr(), out=out.data_ptr(), vectors=out.numel() // 8, columns=out.shape[1])
    return out


def _sum_refusal(x: Tensor, weights: Tensor, positions: Tensor | None) -> str | None:
    return _rows_refusal(x, x.shape[1], weights.shape[1]) or compiler.refusal(describe(x.device), weights.dtype)


def weighted_sum(x: Tensor, weights: Tensor, positions: Tensor | None) -> Tensor:
    out = x.new_empty(len(weights), x.shape[1])
    macros = {"DENSE": x.dtype, "WEIGHTS": weights.dtype, "TOP_K": weights.shape[1]}
    launch = _prepared("weighted_sum", x.device, count_blocks(out.numel() // 8, _THREADS), **macros)
    addresses = {"x": x.data_ptr(), "weights": weights.data_ptr(), "positions": _address(positions)}
    launch(**addresses, out=out.data_ptr(), tokens=len(weights), columns=x.shape[1])
    return out


SORT_BY_EXPERT = Kernel("cuda_sort_by_expert", lambda ids, _: _size_refusal(ids, ids.shape[1]), sort_by_expert)
SCATTER_ROWS = Kernel("cuda_scatter_rows", _scatter_refusal, scatter_rows)
ACTIVATE = Kernel(
    "cuda_activate", lambda x, activation: _rows_refusal(x, x.shape[1] >> activation.gated), activate, is_exact=False
)
WEIGHTED_SUM = Kernel("cuda_weighted_sum", _sum_refusal, weighted_sum)
