"""The host's side of matmul.cuh, which every CUDA product includes: its limits, tilings, macros and fields."""

import abc
import math
from collections.abc import Callable
from typing import Any

import torch

from float8.kernels import costs, kernel
from float8.kernels.gemm.problem import Matmul
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch
from float8.recipe import count_blocks, grid_shape

_LARGEST_SIZE = 2**30  # rows and columns are counted in 32 bits; offsets have 64


class Tiling(kernel.Tiling):
    @abc.abstractmethod
    def work(self, p: Matmul) -> costs.Work: ...

    def microseconds(self, p: Matmul) -> float:
        return costs.microseconds(self.work(p), p.device)

    def is_plausible(self, p: Matmul) -> bool:
        rows = 1 if p.grouping == "ids" else p.rows_per_group
        return min(rows / 5, 96) <= self.shape[0] <= 16 + 3 * rows

    def count_tiles(self, p: Matmul) -> float:
        """Returns how many tiles there are on average, if rows choose their experts at random."""
        return p.count_row_tiles(self.shape[0]) * count_blocks(p.n, self.shape[1])

    def most_tiles(self, p: Matmul) -> int:
        """Bounds the number of tiles for any offsets. Each group may leave all but one row of a tile empty."""
        height, width, _ = self.shape
        row_tiles = p.m if p.grouping == "ids" else (p.m + min(p.groups, p.m) * (height - 1)) // height
        return row_tiles * count_blocks(p.n, width)

    def spread(self, p: Matmul, resident: int, warps: int, x_bytes: int, share: float) -> costs.Work:
        """Returns the part of the work that follows from the tile's shape.

        The busiest multiprocessor gets `share` of it.
        """
        tiles = math.ceil(self.count_tiles(p) * share - 1e-6)
        size = p.weight_bytes + p.m * (x_bytes * p.k + 2 * p.n)
        return costs.Work(size, tiles, count_blocks(tiles, resident), count_blocks(p.k, self.shape[2]), warps, 0)

    def mma_work(self, p: Matmul, resident: int, warps: int, k_warps: int, x_bytes: int = 2) -> costs.Work:
        """Returns all of the work of a kernel on mma.sync but that of converting values. Each block takes one tile."""
        (height, width, depth), rates = self.shape, p.device.rates
        work = self.spread(p, resident, warps, x_bytes, 1 / p.device.multiprocessors)
        x_rows = 1 if p.grouping == "ids" else min(height, p.m)
        return work._replace(
            tensor_cycles=height * width * depth / (rates.mma if x_bytes == 2 else rates.fp8_mma),
            copied_bytes=depth * (width + x_bytes * x_rows),
            reduced=x_rows * width * k_warps if k_warps > 1 else 0,
            group_searches=work.waves if p.grouping == "offsets" else 0,
        )


def refusal(p: Matmul) -> str | None:
    if p.dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 or float16, not {p.dtype}"
    scale_strides = p.weight.scale_group_stride, *p.weight.scale_strides
    if max(p.m, p.n, p.k, *scale_strides) > _LARGEST_SIZE:
        return "takes at most 2^30 rows and columns"
    grid = grid_shape((p.groups, p.n, p.k), p.block)
    last_scale = sum((size - 1) * stride for size, stride in zip(grid, scale_strides, strict=True))
    return None if last_scale < 2**32 else "needs the scales to lie within 16 GiB"


def launch(name: str, p: Matmul, blocks: int, threads: int, shared_bytes: int, **macros: int | str) -> Launch:
    """Returns the launch of a product's kernel. `macros` must include RESIDENT."""
    macros |= {"BLOCK_COLUMNS": p.block[1] if p.has_block_scales else 0, "GROUPED": bool(p.grouping)}
    variant = compiler.variant(name, DENSE=p.dtype, FP8=p.weight.dtype, SHARED_BYTES=shared_bytes, **macros)
    return Launch(variant, p.device, blocks, threads, shared_bytes)


def packer(file: str, struct: str, p: Matmul, **constants: Any) -> Callable[..., bytes]:
    """Packs a struct that extends Matmul, given the addresses of each call."""
    sizes = {"m": p.m, "n": p.n, "k": p.k, "groups": p.groups, "block_rows": kernel.bounded(p.block, (p.n, p.k))[0]}
    strides = dict(zip(("scale_row_stride", "scale_column_stride"), p.weight.scale_strides, strict=True))
    strides["scale_group_stride"] = p.weight.scale_group_stride
    return compiler.struct_of(file, struct).packer(**sizes, **strides, **constants)
