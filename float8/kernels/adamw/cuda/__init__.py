"""Launches adamw.cu, whose tiles are the blocks that share a scale, or else runs of consecutive values."""

import math
from typing import Any

import torch

from float8.kernels.adamw.problem import AdamWStep
from float8.kernels.kernel import Kernel, Run, bounded
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch
from float8.recipe import WHOLE, count_blocks

_THREADS = 128
_VECTORS = 4  # of eight values, for each thread of a team that could be larger
_RUN = 8 * _VECTORS * _THREADS
_LARGEST_TILE = 2**22


def _has_own_scales(p: AdamWStep) -> bool:
    return p.scale is not None and p.block != (WHOLE, WHOLE)


def _matrix_and_tile(p: AdamWStep) -> tuple[tuple[int, ...], tuple[int, int]]:
    if _has_own_scales(p):
        return p.weight.shape[-2:], bounded(p.block, p.weight.shape[-2:])
    return (1, p.weight.numel() if p.scale is None else math.prod(p.weight.shape[-2:])), (1, _RUN)


def _count_tiles(p: AdamWStep) -> int:
    matrix, tile = _matrix_and_tile(p)
    return p.weight.numel() // math.prod(matrix) * math.prod(map(count_blocks, matrix, tile))


def refusal(p: AdamWStep) -> str | None:
    if reason := compiler.refusal(p.weight.device, p.weight.dtype, p.grad.dtype):
        return reason
    if not (p.weight.numel() and _count_tiles(p) < 2**31 and math.prod(_matrix_and_tile(p)[1]) <= _LARGEST_TILE):
        return f"takes between 1 and 2^31 blocks, each of at most {_LARGEST_TILE} values or else a whole matrix"
    return None


def plan(p: AdamWStep) -> Run:
    (rows, columns), (tile_rows, tile_columns) = _matrix_and_tile(p)
    tiles, vectors = _count_tiles(p), tile_rows * count_blocks(tile_columns, 8)
    team = min(_THREADS, 1 << (count_blocks(vectors, _VECTORS) - 1).bit_length())  # threads for each tile
    is_aligned = (columns | tile_columns) % 8 == 0 and all(each.is_aligned for each in (p.weight, p.grad, *p.state))
    macros: dict[str, Any] = {"WEIGHT": p.weight.dtype, "GRADIENT": p.grad.dtype, "TEAM": team, "ALIGNED": is_aligned}
    shares_scales = p.scale is not None and not _has_own_scales(p)
    passes = ["MEASURE", "SHARED"] if shares_scales else ["NONE" if p.scale is None else "OWN"]
    variants = [compiler.variant("adamw", SCALES=each, ONE_ROW=tile_rows == 1, **macros) for each in passes]
    launches = [Launch(each, p.weight.device, count_blocks(tiles, _THREADS // team), _THREADS) for each in variants]
    pack = compiler.struct_of("adamw.cu").packer(
        rows=rows,
        columns=columns,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        tiles_down=count_blocks(rows, tile_rows),
        tiles_across=count_blocks(columns, tile_columns),
        tiles=tiles,
    )

    def run(call: AdamWStep) -> tuple:
        # One tile replaces a shared scale while others have yet to read it, so they read a copy.
        old_scale = call.scale.clone() if shares_scales else call.scale
        largest_codes = call.scale.new_zeros(call.scale.shape, dtype=torch.int32) if shares_scales else None
        arguments = pack(
            weight=call.weight.data_ptr(),
            grad=call.grad.data_ptr(),
            low_bytes=call.state[0].data_ptr(),
            middle_bytes=call.state[1].data_ptr(),
            high_bytes=call.state[2].data_ptr(),
            scale=0 if call.scale is None else call.scale.data_ptr(),
            old_scale=0 if old_scale is None else old_scale.data_ptr(),
            largest_codes=0 if largest_codes is None else largest_codes.data_ptr(),
            coefficients=call.coefficients.data_ptr(),
            seed=call.seed.data_ptr(),
        )
        for launch in launches:
            launch(arguments)
        return call.weight, call.scale, *call.state

    return run


KERNEL = Kernel("cuda_adamw", refusal, plan)
