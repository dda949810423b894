"""The host's side of matmul.cuh, which every CUDA product includes: its limits, macros and fields."""

from collections.abc import Callable
from typing import Any

import torch

from float8.kernels.gemm.problem import Matmul, Operands
from float8.kernels.kernel import bounded
from float8.kernels.runtime.cuda import compiler
from float8.recipe import grid_shape

_LARGEST_SIZE = 2**30  # rows and columns are counted in 32 bits; offsets have 64


def refusal(p: Matmul) -> str | None:
    if p.dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 or float16, not {p.dtype}"
    scale_strides = p.weight.scale_group_stride, *p.weight.scale_strides
    if max(p.m, p.n, p.k, *scale_strides) > _LARGEST_SIZE:
        return "takes at most 2^30 rows and columns"
    grid = grid_shape((p.groups, p.n, p.k), p.block)
    last_scale = sum((size - 1) * stride for size, stride in zip(grid, scale_strides, strict=True))
    return None if last_scale < 2**32 else "needs the scales to lie within 16 GiB"


def variant(name: str, p: Matmul, **macros: int | str) -> compiler.Variant:
    """`macros` include RESIDENT and SHARED_BYTES."""
    macros |= {"BLOCK_COLUMNS": p.block[1] if p.has_block_scales else 0, "GROUPED": bool(p.grouping)}
    return compiler.variant(name, DENSE=p.dtype, FP8=p.weight.dtype, **macros)


def packer(file: str, struct: str, p: Matmul, **constants: Any) -> Callable[..., bytes]:
    """For a struct that extends Matmul. Its addresses are left to each call."""
    sizes = {"m": p.m, "n": p.n, "k": p.k, "groups": p.groups, "block_rows": bounded(p.block, (p.n, p.k))[0]}
    strides = dict(zip(("scale_row_stride", "scale_column_stride"), p.weight.scale_strides, strict=True))
    strides["scale_group_stride"] = p.weight.scale_group_stride
    return compiler.struct_of(file, struct).packer(**sizes, **strides, **constants)


def addresses(operands: Operands, scale: torch.Tensor, out: torch.Tensor) -> dict[str, int]:
    """Those of Matmul, for one weight."""
    (bias,), offsets = operands.biases, operands.offsets
    return {
        "scale": scale.data_ptr(),
        "bias": 0 if bias is None else bias.data_ptr(),
        "out": out.data_ptr(),
        "offsets": 0 if offsets is None else offsets.data_ptr(),
    }


def most_row_tiles(p: Matmul, height: int) -> int:
    """Whatever the offsets are. Each group that has rows may leave all but one row of a tile empty."""
    return p.m if p.grouping == "ids" else (p.m + min(p.groups, p.m) * (height - 1)) // height
