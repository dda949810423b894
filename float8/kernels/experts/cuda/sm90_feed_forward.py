"""Launches sm90_feed_forward.cu, which does both products of a mixture, between the sort and the weighted sum."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from float8.kernels import costs
from float8.kernels.experts import steps
from float8.kernels.experts.cuda.steps import sorting_launch
from float8.kernels.experts.problems import Experts, Mixture, WeightedSum
from float8.kernels.gemm.cuda import matmul, sm90, sm90_mixed_gemm
from float8.kernels.gemm.problem import Matmul, describe_matmul
from float8.kernels.kernel import Kernel, Run, aligned
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import allocator, tensor_map
from float8.recipe import count_blocks

_MOST_ROWS = 64  # of an expert on average. With more it would read each weight several times
_BOX = 32, sm90.STEP
_SPARE_BYTES = 2048  # of shared memory, so that this kernel can start while its small neighbours run
_LINE = 32  # indices in a line of the cache. Counters share none with what is only read


@functools.lru_cache(maxsize=1)  # each tiling asks
def _products(mixture: Mixture) -> list[Matmul]:
    return [describe_matmul(product) for product in mixture.products("offsets")]


class Tiling(sm90_mixed_gemm.Tiling):
    @property
    def kind(self) -> Hashable:
        return self

    def is_plausible(self, mixture: Mixture) -> bool:  # type: ignore[override]
        return super().is_plausible(_products(mixture)[0])

    def work(self, p: Matmul) -> costs.Work:
        """As measured, block scales cost low tiles nothing once there is a row for each expert."""
        work = super().work(p)
        return work._replace(scaled=0) if self.x_rows <= 32 and p.m >= p.groups else work

    def microseconds(self, mixture: Mixture) -> float:  # type: ignore[override]
        """Estimates one run of sm90_mixed_gemm's main loop, over the tiles of both products."""
        (first, second), device = _products(mixture), mixture.x.device
        up, down = self.work(first), self.work(second)
        up_share, down_share = (self.count_tiles(p) / device.multiprocessors for p in (first, second))
        up_tiles, down_tiles = max(1, up_share), max(1, down_share)
        tiles, size = up_tiles + down_tiles, up.memory_bytes + down.memory_bytes
        steps = (up_tiles * up.steps + down_tiles * down.steps) / tiles
        both = up._replace(memory_bytes=size, tiles=tiles, waves=tiles, steps=steps)
        # Blocks go straight on to the second product, so only its last wave leaves some idle. Others make up for half.
        idle = (down.tiles - down_share) / 2
        idling = down._replace(memory_bytes=0, tiles=idle, waves=idle, group_searches=0)
        sorting_and_summing = costs.streaming(device, 2 * second.m * second.n, launches=2 * costs.UNOVERLAPPED)
        return costs.microseconds(both, device) + costs.microseconds(idling, device) + sorting_and_summing


TILINGS = [*(Tiling(x_rows, 128) for x_rows in (16, 32, 64)), *(Tiling(x_rows, 192) for x_rows in (16, 32, 48, 64))]


def refusal(mixture: Mixture) -> str | None:
    up, down = _products(mixture)
    if reason := sm90_mixed_gemm.refusal(up) or sm90_mixed_gemm.refusal(down):
        return reason
    if up.rows_per_group > _MOST_ROWS:
        return f"takes at most {_MOST_ROWS} rows for each expert"
    if sm90.has_short_blocks(up) or sm90.has_short_blocks(down):
        return f"needs blocks whose sides are multiples of 128, not {up.block[0]} x {up.block[1]}"
    if (up.weight.dtype, up.has_block_scales) != (down.weight.dtype, down.has_block_scales):
        return "needs both stacks to have one format, and scales that change along K in both or in neither"
    if 0 in (up.m, up.k, up.groups, down.k, down.n) or up.m * max(up.k, down.k) >= 2**34:
        return "takes between 1 and 2^34 activations"
    return None


def _packer(p: Matmul) -> Callable[[Tensor, Experts, Tensor | None, Tensor, int], bytes]:
    pack = matmul.packer("sm90_feed_forward.cu", "Product", p, weight_group_rows=sm90.group_rows(p))
    layout, device = (sm90.stacked_rows(p), p.k, p.weight.strides[0], _BOX), p.device.handle.index

    def pack_product(x: Tensor, stack: Experts, bias: Tensor | None, out: Tensor, offsets: int) -> bytes:
        return pack(
            x=x.data_ptr(),
            weight=tensor_map(device, stack.weight.qdata.data_ptr(), *layout),
            scale=stack.weight.scale.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            out=out.data_ptr(),
            offsets=offsets,
        )

    return pack_product


def plan(mixture: Mixture, tiling: Tiling) -> Run:
    up, down = _products(mixture)
    device, rows, experts = up.device, up.m, up.groups
    sort = sorting_launch(device, rows, experts)
    pack_sort = compiler.struct_of("sort_by_expert.cu").packer(positions=0, count=rows, experts=experts)
    weighted_sum = steps.WEIGHTED_SUM.plan(WeightedSum(mixture.x.new(rows, down.n), mixture.weights))
    launch = matmul.launch(
        "sm90_feed_forward",
        up,
        blocks=device.multiprocessors,
        threads=128 * (tiling.consumers + 1),
        shared_bytes=compiler.shared_bytes_per_block(device, 1) - _SPARE_BYTES,
        RESIDENT=1,
        CONSUMERS=tiling.consumers,
        X_ROWS=tiling.x_rows,
        ACTIVATION=mixture.activation.function,
        GATED=mixture.activation.gated,
    )
    pack = compiler.struct_of("sm90_feed_forward.cu").packer(top_k=mixture.ids.shape[1])
    pack_up, pack_down = _packer(up), _packer(down)
    first_counter = count_blocks(experts + rows, _LINE) * _LINE
    new_indices = allocator(device, (first_counter + experts + 1,), torch.int32)
    new_hidden, new_out = (allocator(device, (rows, columns), up.dtype) for columns in (down.k, down.n))

    def run(call: Mixture) -> Tensor:
        up_bias, down_bias = (None if stack.bias is None else aligned(stack.bias) for stack in (call.up, call.down))
        indices, hidden, out = new_indices(), new_hidden(), new_out()
        offsets = indices.data_ptr()
        choices, counters = offsets + 4 * experts, offsets + 4 * first_counter
        sort(pack_sort(ids=call.ids.data_ptr(), choices=choices, offsets=offsets, counters=counters))
        first = pack_up(call.x, call.up, up_bias, hidden, offsets)
        second = pack_down(hidden, call.down, down_bias, out, offsets)
        launch(pack(up=first, down=second, choices=choices, counters=counters))
        del indices, hidden  # the sum's result can take their memory
        return weighted_sum(WeightedSum(out, call.weights))

    return run


KERNEL = Kernel("sm90_feed_forward", refusal, plan, tilings=TILINGS, is_exact=False)
