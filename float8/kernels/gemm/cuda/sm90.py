"""What the products that pipeline.cuh feeds have in common: their limits, their tilings and their launches."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from float8.kernels.costs import Work
from float8.kernels.gemm.cuda import matmul
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import aligned
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator, operand_maps
from float8.recipe import count_blocks

STEP = 128  # of pipeline.cuh
SCALE_THREADS = 64  # of staged_scales.cuh
N_MULTIPLE = 8
WGMMA_RATE = 2048  # multiply-adds in each cycle in 16 bits. In fp8 there are twice as many


def device_refusal(p: Matmul) -> str | None:
    reason = None if p.device.capability == 90 else f"needs sm90, and this GPU is sm{p.device.capability}"
    return compiler.refusal(p.device) or reason


def refusal(p: Matmul, narrowest_block: int) -> str | None:
    if reason := device_refusal(p):
        return reason
    if p.n % N_MULTIPLE or p.k % 16:
        return f"needs N to be a multiple of {N_MULTIPLE} and K of 16, not {p.n} and {p.k}"
    row_stride, column_stride = p.weight.strides
    if column_stride != 1 or row_stride % 16 or row_stride < p.k or not p.weight.is_aligned:
        return "needs each row of the weight to be contiguous and to start on a 16-byte boundary"
    if p.has_block_scales and p.block[1] % narrowest_block:
        return f"needs blocks to be a multiple of {narrowest_block} wide, not {p.block[1]}"
    if p.weight.group_stride % row_stride or stacked_rows(p) > 2**30:
        return "needs the experts to lie whole rows apart, and at most 2^30 rows in all"
    return matmul.refusal(p)


def has_short_blocks(p: Matmul) -> bool:
    """Tells whether a scale that changes along k can also change within 128 x 128 weights."""
    return p.has_block_scales and (p.block[1] % STEP != 0 or (p.block[0] % 128 != 0 and p.block[0] < p.n))


def has_scales_in_fours(p: Matmul) -> bool:
    """Tells whether each step has four scales for each row, in a grid that `aligned` leaves in its layout."""
    columns, group_stride = p.k // 32, p.weight.scale_group_stride
    is_contiguous = p.weight.scale_strides == (columns, 1) and group_stride == p.n * columns * bool(p.grouping)
    return p.block == (1, 32) and p.k % STEP == 0 and is_contiguous


def group_rows(p: Matmul) -> int:
    """Returns how many rows each expert starts after the last, since TMA sees all as one matrix."""
    return p.weight.group_stride // p.weight.strides[0]


def stacked_rows(p: Matmul) -> int:
    return (p.groups - 1) * group_rows(p) + p.n


@dataclass(frozen=True)
class Tiling(matmul.Tiling, abc.ABC):
    x_rows: int
    weight_rows: int
    splits: int = 1  # blocks that share a tile, each summing a part of k
    resident: int = 1  # blocks on each multiprocessor
    shares_x: bool = False  # whether two blocks with neighbouring tiles each load half of x for both
    depth: int = STEP

    @property
    def cluster_size(self) -> int:
        return 2 if self.shares_x else self.splits

    @property
    def shape(self) -> tuple[int, int, int]:
        """The tile of a whole cluster."""
        return self.x_rows, self.weight_rows << self.shares_x, self.depth

    def wgmma_work(self, p: Matmul, warps: int, x_bytes: int = 2) -> Work:
        """Returns all of the work but that of converting values, in which the kernels differ."""
        # A cluster lies within one group of multiprocessors, so large ones leave some of them unused.
        usable = p.device.multiprocessors * (7 if self.cluster_size > 2 else 8) // 8
        work = self.spread(p, self.resident, warps, x_bytes, self.cluster_size / usable)
        x_rows = min(self.x_rows, p.m)
        loaded = self.weight_rows + x_bytes * x_rows / (1 + self.shares_x)
        return work._replace(
            steps=count_blocks(count_blocks(p.k, self.depth), self.splits),
            tensor_cycles=self.x_rows * self.weight_rows * self.depth * x_bytes / (2 * WGMMA_RATE),
            l2_bytes=self.depth * loaded,
            reduced=x_rows * self.weight_rows if self.splits > 1 else 0,
            cluster_meetings=work.waves if self.splits > 1 else self.shares_x,
            group_searches=bool(p.grouping),  # blocks are persistent
        )

    def launch(self, name: str, p: Matmul, threads: int, spare_bytes: int = 0, **macros: int | str) -> Launch:
        """Returns the launch.

        Clusters that split k take one tile each, and others take turns with no more than needed.
        """
        tiles, room = self.most_tiles(p), max(1, p.device.multiprocessors * self.resident // self.cluster_size)
        if p.grouping:
            clusters = min(tiles, room)
        else:
            clusters = tiles if self.splits > 1 else count_blocks(tiles, count_blocks(tiles, room))
        shared_bytes = compiler.shared_bytes_per_block(p.device, self.resident) - spare_bytes // self.resident
        macros |= {"SPLITS": self.splits, "RESIDENT": self.resident}
        return matmul.launch(name, p, clusters * self.cluster_size, threads, shared_bytes, **macros)


def multiplying_16_bit_x(
    p: Matmul, x_rows: int, launch: Launch, pack: Callable, map_weight: Callable, weight_layout: tuple, in_fours: bool
) -> Multiply:
    """Serves both kernels that widen the weight. With `in_fours` they copy its scales 16 bytes at a time."""
    x_layout, device = (p.m, 2 * p.k, 2 * p.k, x_rows), p.device.handle.index
    allocate = allocator(p.device, p.out_shape, p.dtype)

    def multiply(operands: Operands) -> list[Tensor]:
        ((qdata, scale, _),), (bias,), offsets = operands.weights, operands.biases, operands.offsets
        out, scale = allocate(), aligned(scale) if in_fours else scale
        arguments = pack(
            x=operand_maps(device, operands.x.data_ptr(), *x_layout),
            weight=map_weight(device, qdata.data_ptr(), *weight_layout),
            scale=scale.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            out=out.data_ptr(),
            offsets=0 if offsets is None else offsets.data_ptr(),
        )
        launch(arguments)
        return [out]

    return multiply
