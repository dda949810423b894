"""Launches sort_by_expert.cu, scatter_rows.cu, activate.cu and weighted_sum.cu."""

from typing import Any

import torch
from torch import Tensor

from float8.kernels.casts.cuda import quantize
from float8.kernels.casts.problems import Quantize
from float8.kernels.experts.problems import Activate, ActivateQuantize, ScatterRows, SortByExpert, WeightedSum
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.kernels.runtime.device import Device
from float8.kernels.specs import TensorSpec
from float8.recipe import count_blocks

_THREADS = 128
_MOST_CHOICES = 32  # a thread holds a vector of each


def _launch(name: str, device: Device, vectors: int, **macros: Any) -> Launch:
    """Returns a launch with a thread for each vector."""
    return Launch(compiler.variant(name, **macros), device, count_blocks(vectors, _THREADS), _THREADS)


def _size_refusal(tensor: TensorSpec, top_k: int = 1) -> str | None:
    fits = tensor.numel() and tensor.shape[0] * top_k <= 2**30 and 0 < top_k <= _MOST_CHOICES
    reason = None if fits else f"takes between 1 and 2^30 rows, and at most {_MOST_CHOICES} for each token"
    return compiler.refusal(tensor.device) or reason


def _rows_refusal(x: TensorSpec, columns: int, top_k: int = 1) -> str | None:
    fits = x.dtype in (torch.bfloat16, torch.float16) and columns % 8 == 0
    return _size_refusal(x, top_k) or (None if fits else "takes rows of bfloat16 or float16, in eights")


def sorting_launch(device: Device, count: int, experts: int) -> Launch:
    threads = 256 if count <= 2048 else 1024
    return Launch(compiler.variant("sort_by_expert", THREADS=threads), device, experts + 1, threads)


def _plan_sort(p: SortByExpert) -> Run:
    device, count = p.ids.device, p.ids.numel()
    launch = sorting_launch(device, count, p.experts)
    pack = compiler.struct_of("sort_by_expert.cu").packer(choices=0, counters=0, count=count, experts=p.experts)
    new_positions, new_offsets = (allocator(device, shape, torch.int32) for shape in (p.ids.shape, (p.experts,)))

    def run(call: SortByExpert) -> tuple[Tensor, Tensor]:
        positions, offsets = new_positions(), new_offsets()
        launch(pack(ids=call.ids.data_ptr(), positions=positions.data_ptr(), offsets=offsets.data_ptr()))
        return positions, offsets

    return run


def _scatter_refusal(p: ScatterRows) -> str | None:
    vectors, rest = divmod(p.x.shape[1] * p.x.dtype.itemsize, 16)
    fits = not rest and (p.scale is None or p.scale.shape[1] <= vectors)
    reason = None if fits else "needs rows, and groups, of 16 bytes at a time"
    return _size_refusal(p.x, p.positions.shape[1]) or reason


def _plan_scatter(p: ScatterRows) -> Run:
    (tokens, top_k), columns, device = p.positions.shape, p.x.shape[1], p.x.device
    rows, vectors, scale_columns = (
        tokens * top_k,
        columns * p.x.dtype.itemsize // 16,
        p.scale.shape[1] if p.scale else 0,
    )
    launch = _launch("scatter_rows", device, tokens * vectors, TOP_K=top_k)
    pack = compiler.struct_of("scatter_rows.cu").packer(tokens=tokens, row_vectors=vectors, scale_columns=scale_columns)
    new_out = allocator(device, (rows, columns), p.x.dtype)
    new_scale = allocator(device, (rows, scale_columns), torch.float32, (1, rows))

    def run(call: ScatterRows) -> tuple[Tensor, Tensor | None]:
        x, scale, positions = call
        out, out_scale = new_out(), None if scale is None else new_scale()
        row_stride, column_stride = (0, 0) if scale is None else scale.stride()  # as its quantizer laid it out
        arguments = pack(
            x=x.data_ptr(),
            scale=0 if scale is None else scale.data_ptr(),
            positions=positions.data_ptr(),
            out=out.data_ptr(),
            out_scale=0 if out_scale is None else out_scale.data_ptr(),
            scale_row_stride=row_stride,
            scale_column_stride=column_stride,
        )
        launch(arguments)
        return out, out_scale

    return run


def _plan_activate(p: Activate) -> Run:
    (function, gated), rows, columns = p.activation, p.x.shape[0], p.x.shape[1] >> p.activation.gated
    launch = _launch("activate", p.x.device, rows * columns // 8, DENSE=p.x.dtype, ACTIVATION=function, GATED=gated)
    pack = compiler.struct_of("activate.cu").packer(vectors=rows * columns // 8, columns=columns)
    allocate = allocator(p.x.device, (rows, columns), p.x.dtype)

    def run(call: Activate) -> Tensor:
        out = allocate()
        launch(pack(x=call.x.data_ptr(), out=out.data_ptr()))
        return out

    return run


def _quantizing(p: ActivateQuantize) -> Quantize:
    activated = p.x._replace(shape=(p.x.shape[0], p.x.shape[1] >> p.activation.gated))
    return Quantize(activated, p.block, p.dtype, 0.0, p.cap)


def _sum_refusal(p: WeightedSum) -> str | None:
    return _rows_refusal(p.x, p.x.shape[1], p.weights.shape[1]) or compiler.refusal(p.x.device, p.weights.dtype)


def _plan_sum(p: WeightedSum) -> Run:
    (tokens, top_k), columns, dtypes = p.weights.shape, p.x.shape[1], {"DENSE": p.x.dtype, "WEIGHTS": p.weights.dtype}
    launch = _launch("weighted_sum", p.x.device, tokens * columns // 8, TOP_K=top_k, **dtypes)
    pack = compiler.struct_of("weighted_sum.cu").packer(tokens=tokens, columns=columns)
    allocate = allocator(p.x.device, (tokens, columns), p.x.dtype)

    def run(call: WeightedSum) -> Tensor:
        out, positions = allocate(), 0 if call.positions is None else call.positions.data_ptr()
        launch(pack(x=call.x.data_ptr(), weights=call.weights.data_ptr(), positions=positions, out=out.data_ptr()))
        return out

    return run


SORT_BY_EXPERT = Kernel("cuda_sort_by_expert", lambda p: _size_refusal(p.ids, p.ids.shape[1]), _plan_sort)
SCATTER_ROWS = Kernel("cuda_scatter_rows", _scatter_refusal, _plan_scatter)
ACTIVATE = Kernel(
    "cuda_activate", lambda p: _rows_refusal(p.x, p.x.shape[1] >> p.activation.gated), _plan_activate, is_exact=False
)
ACTIVATE_QUANTIZE = Kernel(
    "cuda_activate_quantize",
    lambda p: quantize.refusal(_quantizing(p)),
    lambda p: quantize.plan(_quantizing(p), p.activation),
    is_exact=False,
)
WEIGHTED_SUM = Kernel("cuda_weighted_sum", _sum_refusal, _plan_sum)
