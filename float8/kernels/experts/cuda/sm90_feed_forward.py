"""sm90_feed_forward.cu: both products of a mixture's experts in one launch, after one of sort_by_expert.cu."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from float8.kernels import kernel
from float8.kernels.experts.cuda.steps import sorting_launch
from float8.kernels.gemm.cuda import matmul, sm90, sm90_mixed_gemm
from float8.kernels.gemm.problem import Matmul, MatmulOptions, Operands, describe_matmul, signature
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator, tensor_map
from float8.kernels.runtime.device import describe
from float8.quantized import Quantized
from float8.recipe import Block, count_blocks
from float8.routing import Activation

Stack = tuple[Tensor, Tensor, Tensor | None]  # data [experts, n, k], scales and biases

_BOX = 32, sm90.STEP
_ROOM = 2048  # of shared memory, so that this kernel can start while its small neighbours run
_LINE = 32  # indices in a line of the cache. Counters share none with what is only read


class Tiling(NamedTuple):
    consumers: int
    x_rows: int
    blocks: int


class Job(NamedTuple):
    """The products are grouped by offsets, and have a row for each choice."""

    up: Matmul
    down: Matmul
    top_k: int
    activation: Activation


class Costs(NamedTuple):
    """In microseconds on an H200. benchmarks/feed_forward_tilings.py fits them."""

    start: float  # with the sort and the weighted sum
    step: float
    step_per_consumer: float
    step_per_result: float
    block_scales: float  # the factor by which they lengthen a step
    tile: float
    memory_byte: float
    idling: float  # of the time that blocks idle at the end, the part that the others do not make up for


COSTS = Costs(
    start=10.5,
    step=0.105,
    step_per_consumer=0.0769,
    step_per_result=0.0024,
    block_scales=1.19,
    tile=0.532,
    memory_byte=2.19e-07,
    idling=0.841,
)
SHAPES = [(consumers, x_rows) for consumers in (2, 3) for x_rows in (16, 32, 48, 64)]


def microseconds(job: Job, tiling: Tiling, costs: Costs | None = None) -> float:
    (up, down, *_), (consumers, x_rows, blocks), c = job, tiling, costs or COSTS
    step = c.step + consumers * (c.step_per_consumer + c.step_per_result * x_rows)
    step *= c.block_scales if up.has_block_scales else 1
    up_turns, down_turns = (p.count_row_tiles(x_rows) * count_blocks(p.n, 64 * consumers) / blocks for p in (up, down))
    up_tile, down_tile = (count_blocks(p.k, sm90.STEP) * step + c.tile for p in (up, down))
    # With few tiles, the last expert's two products follow each other.
    computing = max(up_turns * up_tile + down_turns * down_tile, math.ceil(up_turns) * up_tile + down_tile)
    loading = c.memory_byte * sum(p.active_groups * p.n * p.k + 2 * p.m * (p.n + p.k) for p in (up, down))
    idle_at_the_end = -down_turns % 1 * down_tile
    return c.start + (computing**8 + loading**8) ** (1 / 8) + c.idling * idle_at_the_end


def choose_tiling(job: Job) -> Tiling:
    tilings = (Tiling(*shape, job.up.device.multiprocessors) for shape in SHAPES)
    return min(tilings, key=lambda tiling: microseconds(job, tiling))


def job_refusal(job: Job) -> str | None:
    up, down, _, activation = job
    if reason := sm90_mixed_gemm.refusal(up) or sm90_mixed_gemm.refusal(down):
        return reason
    if sm90.has_short_blocks(up) or sm90.has_short_blocks(down):
        return f"needs blocks whose sides are multiples of 128, not {up.block[0]} x {up.block[1]}"
    if 0 in (up.m, up.k, up.groups, down.k, down.n) or (up.groups, up.n) != (down.groups, down.k << activation.gated):
        return "needs two stacks that lead from one to the other, and some rows"
    if (up.weight.dtype, up.has_block_scales) != (down.weight.dtype, down.has_block_scales):
        return "needs both stacks to have one format, and scales that change along K in both or in neither"
    return None if up.m * max(up.k, down.k) < 2**34 else "takes fewer than 2^34 activations"


def _shared_bytes(job: Job) -> int:
    return compiler.shared_bytes_per_block(job.up.device, 1) - _ROOM


def variant(job: Job, tiling: Tiling) -> compiler.Variant:
    return matmul.variant(
        "sm90_feed_forward",
        job.up,
        RESIDENT=1,
        SHARED_BYTES=_shared_bytes(job),
        CONSUMERS=tiling.consumers,
        X_ROWS=tiling.x_rows,
        ACTIVATION=job.activation.function,
        GATED=job.activation.gated,
    )


def _packer(p: Matmul) -> Callable[[Tensor, Stack, Tensor, int], bytes]:
    pack = matmul.packer("sm90_feed_forward.cu", "Product", p, weight_group_rows=sm90.group_rows(p))
    layout, device = (sm90.stacked_rows(p), p.k, p.weight.strides[0], _BOX), p.device.handle.index

    def pack_product(x: Tensor, stack: Stack, out: Tensor, offsets: int) -> bytes:
        qdata, scale, bias = stack
        return pack(
            x=x.data_ptr(),
            weight=tensor_map(device, qdata.data_ptr(), *layout),
            scale=scale.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            out=out.data_ptr(),
            offsets=offsets,
        )

    return pack_product


def plan(job: Job, tiling: Tiling) -> Callable[[Tensor, Tensor, Stack, Stack], Tensor]:
    device, rows, experts, dtype = job.up.device, job.up.m, job.up.groups, job.up.dtype
    sort = Launch(*sorting_launch(device, rows, experts))
    pack_sort = compiler.struct_of("sort_by_expert.cu").packer(positions=0, count=rows, experts=experts)
    threads = 128 * (tiling.consumers + 1)
    launch = Launch(variant(job, tiling), device, tiling.blocks, threads, _shared_bytes(job))
    pack = compiler.struct_of("sm90_feed_forward.cu").packer(top_k=job.top_k)
    pack_up, pack_down = _packer(job.up), _packer(job.down)
    first_counter = count_blocks(experts + rows, _LINE) * _LINE
    new_indices = allocator(device, (first_counter + experts + 1,), torch.int32)
    new_hidden, new_out = (allocator(device, (rows, columns), dtype) for columns in (job.down.k, job.down.n))

    def run(x: Tensor, ids: Tensor, up: Stack, down: Stack) -> Tensor:
        indices, hidden, out = new_indices(), new_hidden(), new_out()
        offsets = indices.data_ptr()
        choices, counters = offsets + 4 * experts, offsets + 4 * first_counter
        sort(pack_sort(ids=ids.data_ptr(), choices=choices, offsets=offsets, counters=counters))
        first, second = pack_up(x, up, hidden, offsets), pack_down(hidden, down, out, offsets)
        launch(pack(up=first, down=second, choices=choices, counters=counters))
        return out

    return run


def _signatures(x: Tensor, up: Stack, down: Stack, block: Block) -> tuple[tuple, tuple]:
    first, second = (Operands(x, (Quantized(qdata, scale, block),), (bias,)) for qdata, scale, bias in (up, down))
    return signature(first), signature(second)


def _job_of(signatures: tuple[tuple, tuple], shape: torch.Size, activation: Activation) -> Job:
    def product(x: tuple, _: None, weights: tuple, block: Block, *absent: None) -> Matmul:
        (_, dtype, device), (experts, _, k) = x, weights[0][0][0]
        rows, offsets = ((shape.numel(), k), dtype, device), ((experts,), torch.int32, device)
        p = describe_matmul(rows, None, weights, block, None, offsets, None, MatmulOptions("none"))
        return replace(p, device=describe(device))

    return Job(product(*signatures[0]), product(*signatures[1]), shape[1], activation)


@functools.lru_cache(maxsize=4096)
def _planned(signatures: tuple[tuple, tuple], shape: torch.Size, activation: Activation, tiling: Tiling) -> Callable:
    return plan(_job_of(signatures, shape, activation), tiling)


def refusal(
    x: Tensor, ids: Tensor, up: Stack, down: Stack, block: Block, activation: Activation, tiling: Tiling
) -> str | None:
    return job_refusal(_job_of(_signatures(x, up, down, block), ids.shape, activation))


def feed_forward(
    x: Tensor, ids: Tensor, up: Stack, down: Stack, block: Block, activation: Activation, tiling: Tiling
) -> Tensor:
    up, down = ((qdata, scale, bias if bias is None else kernel.aligned(bias)) for qdata, scale, bias in (up, down))
    return _planned(_signatures(x, up, down, block), ids.shape, activation, tiling)(x, ids, up, down)


KERNEL = kernel.Kernel("sm90_feed_forward", refusal, feed_forward, is_exact=False)
