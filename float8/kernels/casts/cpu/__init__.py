"""Calls quantize.cpp, dequantize.cpp and stochastic_round.cpp."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from float8.kernels.kernel import bounded
from float8.kernels.runtime.cpu.loading import Function, dtype_codes, struct_of
from float8.recipe import Block, grid_shape


def grid_packer(strides: Sequence[int], block: Block, shape: Sequence[int]) -> Callable[..., bytes]:
    """Packs the Grid of scales.h, given the address of its `scales`."""
    rows, columns = bounded(block, shape)
    layout = {"row_stride": strides[0], "column_stride": strides[1], "block_rows": rows, "block_columns": columns}
    return struct_of("scales.h", "Grid").packer(**layout)


def _call(function: Function, dense: torch.dtype, fp8: torch.dtype, **fields: object) -> None:
    function(struct_of(f"{function.name}.cpp").pack(dense=dtype_codes()[dense], fp8=dtype_codes()[fp8], **fields))


def _matrix_refusal(function: Function, matrix: Tensor, dense: torch.dtype) -> str | None:
    if reason := function.refusal(matrix.device, dense):
        return reason
    if matrix.numel() == 0 or matrix.stride(1) != 1:
        return "needs rows that are contiguous and not empty"
    return function.build_refusal()


def quantize_refusal(function: Function, x: Tensor, *job: object) -> str | None:
    return _matrix_refusal(function, x, x.dtype)


def quantize(
    function: Function,
    x: Tensor,
    block: Block,
    dtype: torch.dtype,
    amax_min: float = 0.0,
    amax_max: float = math.inf,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    qdata = x.new_empty(x.shape, dtype=dtype)
    scales = x.new_zeros(grid_shape(x.shape, block), dtype=torch.float32) if scale is None else scale
    grid = grid_packer(scales.stride(), block, x.shape)(scales=scales.data_ptr())
    matrix = {"x": x.data_ptr(), "row_stride": x.stride(0), "rows": len(x), "columns": x.shape[1]}
    scaling = {"grid": grid, "has_stored_scales": scale is not None, "amax_min": amax_min, "amax_max": amax_max}
    _call(function, x.dtype, dtype, qdata=qdata.data_ptr(), **matrix, **scaling)
    return qdata, scales


def dequantize_into(
    function: Function, out: Tensor, qdata: Tensor, scale: Tensor, block: Block, corner: tuple[int, int] = (0, 0)
) -> Tensor:
    """Fills the contiguous `out` with the piece of the matrix that starts at `corner`. It may cut through blocks."""
    grid = grid_packer(scale.stride(), block, qdata.shape)(scales=scale.data_ptr())
    matrix = {"qdata": qdata.data_ptr(), "row_stride": qdata.stride(0), "grid": grid}
    piece = {"first_row": corner[0], "first_column": corner[1], "rows": len(out), "columns": out.shape[1]}
    _call(function, out.dtype, qdata.dtype, out=out.data_ptr(), **matrix, **piece)
    return out


def dequantize(function: Function, qdata: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    return dequantize_into(function, qdata.new_empty(qdata.shape, dtype=dtype), qdata, scale, block)


def stochastic_round_refusal(function: Function, x: Tensor) -> str | None:
    reason = function.refusal(x.device, x.dtype)
    return reason or (function.build_refusal() if x.numel() else "needs at least one element")


def stochastic_round(function: Function, x: Tensor, dtype: torch.dtype, seed: Tensor, first_index: int = 0) -> Tensor:
    x = x.contiguous()
    codes = x.new_empty(x.shape, dtype=dtype)
    addresses = {"x": x.data_ptr(), "codes": codes.data_ptr(), "seed": seed.data_ptr()}
    _call(function, x.dtype, dtype, **addresses, count=x.numel(), first_index=first_index)
    return codes


# Each job's refusal and function.
JOBS: dict[str, tuple[Callable, Callable]] = {
    "quantize": (quantize_refusal, quantize),
    "dequantize": (_matrix_refusal, dequantize),
    "stochastic_round": (stochastic_round_refusal, stochastic_round),
}
