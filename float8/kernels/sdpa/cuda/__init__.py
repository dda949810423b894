"""Launches the kernels that round the keys and values, and then sm90_attention.cu or mma_attention.cu."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8.kernels.kernel import Arithmetic, Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.kernels.runtime.device import Rates
from float8.kernels.sdpa.problem import Sdpa, microseconds, real_keys
from float8.kernels.specs import TensorSpec
from float8.recipe import count_blocks
from float8.reference.sdpa import ROTATED, TILE, result_strides

HEAD_SIZES = (64, 128)
_LOG2_E = 1.4426950408889634
_MOST_TOKENS = 2**24  # Float32 counts so many exactly.
_STATISTICS_SPLITS, _STATISTICS_THREADS = 16, 256  # of key_value_statistics.cu
_KEY_SCALES_BYTES = 256  # with their shifts, and the padding at the end of a Tile
_MASK_ROWS = 32  # for each block of pack_mask.cu
_LAUNCHES_MICROSECONDS = 10
_BLOCK_CYCLES = 14000  # to round its queries and to store its results, as measured on an H200
_CACHED_BYTES = 18 * 10**6  # of tiles that running blocks read, which L2 should hold


def narrow_format(arithmetic: Arithmetic) -> torch.dtype:
    """Returns the format of a kernel's probabilities and values."""
    return torch.float16 if arithmetic.rounds_operands else torch.float8_e4m3fn


class _Design(NamedTuple):
    """What differs between the kernels."""

    file: str
    narrow: torch.dtype
    block_queries: int
    threads: int
    shared_bytes: Callable[[int, int], int]  # from the bytes of a tile, and the head size
    rates: Callable[[Rates], tuple[float, float]]  # of the scores' product and of the values'


def _refusal(design: _Design, p: Sdpa) -> str | None:
    device = p.query.device
    if reason := compiler.refusal(device):
        return reason
    if design.file.startswith("sm90") and device.capability != 90:
        return f"needs sm90, and this GPU is sm{device.capability}"
    if design.narrow.itemsize == 1 and device.capability < 89:
        return f"needs sm89 or newer, and this GPU is sm{device.capability}"
    if p.query.dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 or float16, not {p.query.dtype}"
    return None if max(p.query.shape[2], p.key.shape[2]) <= _MOST_TOKENS else "takes at most 2^24 tokens"


def _microseconds(design: _Design, p: Sdpa) -> float:
    device = p.query.device
    products = microseconds(p, design.rates(device.rates), design.block_queries, _BLOCK_CYCLES)
    rounding_bytes = p.key.numel() * (4 * p.key.dtype.itemsize + 1 + design.narrow.itemsize)  # two reads and a write
    return products + rounding_bytes / device.bandwidth + _LAUNCHES_MICROSECONDS


def _is_readable(spec: TensorSpec) -> bool:
    """Tells whether each token is a run of aligned 16-byte vectors."""
    return spec.is_aligned and spec.strides[3] == 1 and not any(stride % 8 for stride in spec.strides[:3])


def _tokens(spec: TensorSpec) -> Callable[[Tensor], tuple[Tensor, bytes]]:
    """Returns the function that gives a tensor or its readable copy, and the struct Tokens for that."""
    is_readable = _is_readable(spec)
    strides = (spec if is_readable else spec.new(*spec.shape)).strides
    fields = dict(zip(("batch_stride", "head_stride", "token_stride"), strides, strict=False))
    pack = compiler.struct_of("sdpa_tile.cuh", "Tokens").packer(**fields, heads=spec.shape[1])

    def describe(tensor: Tensor) -> tuple[Tensor, bytes]:
        tensor = tensor if is_readable else tensor.clone(memory_format=torch.contiguous_format)
        return tensor, pack(data=tensor.data_ptr())

    return describe


def _variant(name: str, p: Sdpa, narrow: torch.dtype, **macros: int) -> compiler.Variant:
    return compiler.variant(name, DENSE=p.query.dtype, HEAD=p.query.shape[3], NARROW=narrow, **macros)


def _tile_bytes(p: Sdpa, narrow: torch.dtype) -> int:
    return TILE * p.query.shape[3] * (1 + narrow.itemsize) + _KEY_SCALES_BYTES


def _heads_at_a_time(p: Sdpa, narrow: torch.dtype) -> int:
    """Returns how many query heads' blocks take turns. Only under causality is there a long one to start early."""
    head_bytes = count_blocks(real_keys(p), TILE) * _tile_bytes(p, narrow)
    return max(1, _CACHED_BYTES // head_bytes) * (p.query.shape[1] // p.key.shape[1]) if p.is_causal else 1


def _plan_rounding(p: Sdpa, narrow: torch.dtype) -> Callable[[Sdpa], tuple[Tensor, Tensor]]:
    """Returns the function that gives the tiles of sdpa_tile.cuh, and the values' scales."""
    (batch, heads, _, size), keys, device = p.key.shape, real_keys(p), p.key.device
    tiles, splits = count_blocks(keys, TILE), batch * heads * _STATISTICS_SPLITS
    measure = Launch(_variant("key_value_statistics", p, narrow), device, splits, _STATISTICS_THREADS)
    round_tiles = Launch(_variant("round_keys_and_values", p, narrow), device, batch * heads * tiles, 2 * size)
    real_stride = keys if p.mask is not None and p.mask.shape[0] > 1 else 0
    pack = compiler.struct_of("sdpa_rounding.cuh").packer(keys=keys, is_real_stride=real_stride)
    describe_key, describe_value = _tokens(p.key), _tokens(p.value)
    allocate_statistics = allocator(device, (splits, 2 * size + 1), torch.float32)
    allocate_tiles = allocator(device, (batch, heads, tiles, _tile_bytes(p, narrow)), torch.uint8)
    allocate_scales = allocator(device, (batch, heads, size), torch.float32)

    def run(call: Sdpa) -> tuple[Tensor, Tensor]:
        (_key, key), (_value, value) = describe_key(call.key), describe_value(call.value)
        is_real = None if call.mask is None else call.mask.any(1).contiguous()
        statistics, tiles, value_scales = allocate_statistics(), allocate_tiles(), allocate_scales()
        arguments = pack(
            key=key,
            value=value,
            is_real=0 if is_real is None else is_real.data_ptr(),
            statistics=statistics.data_ptr(),
            tiles=tiles.data_ptr(),
            value_scales=value_scales.data_ptr(),
        )
        measure(arguments)
        round_tiles(arguments)
        return tiles, value_scales

    return run


def _plan_packing(mask: TensorSpec) -> Callable[[Tensor], Tensor]:
    (batch, rows, keys), (batch_stride, row_stride, key_stride) = mask.shape, mask.strides
    tiles = count_blocks(keys, TILE)
    launch = Launch(compiler.variant("pack_mask"), mask.device, batch * tiles * count_blocks(rows, _MASK_ROWS), TILE)
    strides = {"batch_stride": batch_stride, "row_stride": row_stride, "key_stride": key_stride}
    pack = compiler.struct_of("pack_mask.cu").packer(**strides, rows=rows, keys=keys)
    allocate = allocator(mask.device, (batch, tiles, rows, TILE // 32), torch.int32)

    def run(mask: Tensor) -> Tensor:
        words = allocate()
        launch(pack(mask=mask.data_ptr(), words=words.data_ptr()))
        return words

    return run


def _plan(design: _Design, p: Sdpa) -> Run:
    (batch, heads, queries, size), device = p.query.shape, p.query.device
    variant = _variant(design.file, p, design.narrow, IS_CAUSAL=p.is_causal, HAS_MASK=p.mask is not None)
    blocks = batch * heads * count_blocks(queries, design.block_queries)
    attend = Launch(variant, device, blocks, design.threads, design.shared_bytes(_tile_bytes(p, design.narrow), size))
    round_keys_and_values, pack_mask = _plan_rounding(p, design.narrow), p.mask and _plan_packing(p.mask)
    out_spec = p.query.new(*p.query.shape)._replace(strides=result_strides(p.query.shape, p.query.strides))
    allocate = allocator(device, out_spec.shape, out_spec.dtype, out_spec.strides)
    describe_query, describe_out = _tokens(p.query), _tokens(out_spec)
    mask_batch, mask_rows, _ = p.mask.shape if p.mask else (1, 1, 0)
    pack = compiler.struct_of("sdpa_softmax.cuh").packer(
        queries=queries,
        keys=real_keys(p),
        key_heads=p.key.shape[1],
        mask_batch=mask_batch,
        mask_rows=mask_rows,
        heads_at_a_time=_heads_at_a_time(p, design.narrow),
        scale=p.scale * _LOG2_E / ROTATED,
    )

    def run(call: Sdpa) -> Tensor:
        (_query, query), (out, packed_out) = describe_query(call.query), describe_out(allocate())
        mask: Any = pack_mask and pack_mask(call.mask)
        tiles, value_scales = round_keys_and_values(call)
        addresses = {"tiles": tiles.data_ptr(), "value_scales": value_scales.data_ptr()}
        attend(pack(query=query, out=packed_out, mask=0 if mask is None else mask.data_ptr(), **addresses))
        return out

    return run


def _kernel(name: str, design: _Design, instruction: str) -> Kernel:
    return Kernel(
        name,
        functools.partial(_refusal, design),
        functools.partial(_plan, design),
        estimate=functools.partial(_microseconds, design),
        is_exact=False,
        arithmetic=Arithmetic(fp8_run=TILE) if design.narrow.itemsize == 1 else Arithmetic(rounds_operands=True),
        instruction=instruction,
    )


_SM90 = _Design(
    "sm90_attention",
    torch.float8_e4m3fn,
    block_queries=192,
    threads=512,
    shared_bytes=lambda tile, size: 5 * count_blocks(1024 + tile, 1024) * 1024 + 192 * size + 1024,
    rates=lambda rates: (rates.fp8_library, rates.fp8_library),
)
_MMA = _Design(
    "mma_attention",
    torch.float8_e4m3fn,
    block_queries=128,
    threads=256,
    shared_bytes=lambda tile, size: 2 * tile,
    rates=lambda rates: (2 * rates.mma, rates.fp8_mma),
)
_MMA_MIXED = _MMA._replace(narrow=torch.float16, rates=lambda rates: (2 * rates.mma, rates.mma))

KERNELS = [
    _kernel("sm90_attention", _SM90, r"wgmma\S*s32\.s8\.s8"),
    _kernel("cuda_mma_attention", _MMA, r"mma\S*f32\.e4m3\.e4m3"),
    _kernel("cuda_mma_mixed_attention", _MMA_MIXED, r"mma\S*s32\.s8\.s8"),
]
