"""Launches quantize_scaled_rows.cu."""

import torch
from torch import Tensor

from float8.kernels.casts.cuda.quantize import team_size
from float8.kernels.gradients.cuda.limits import address, has_whole_vectors, layout_refusal, size_refusal
from float8.kernels.gradients.problems import QuantizeScaledRows
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.recipe import count_blocks

_MOST_VECTORS = 8  # that a thread's registers hold


def refusal(p: QuantizeScaledRows) -> str | None:
    return compiler.refusal(p.x.device, p.x.dtype) or size_refusal(p.x) or layout_refusal(p.x, p.factors, p.offsets)


def plan(p: QuantizeScaledRows) -> Run:
    (rows, columns), device, is_grouped = p.x.shape, p.x.device, p.offsets is not None
    team = team_size(count_blocks(columns, 8))
    vectors = count_blocks(columns, 8 * team)
    pieces = count_blocks(vectors, _MOST_VECTORS)
    variant = compiler.variant(
        "quantize_scaled_rows",
        DENSE=p.x.dtype,
        FP8=p.dtype,
        ALIGNED=has_whole_vectors(p.x, p.factors),
        TEAM=team,
        VECTORS=count_blocks(vectors, pieces),
        PIECES=pieces,
        GROUPED=is_grouped,
    )
    threads = max(team, 128)
    launch = Launch(variant, device, count_blocks(rows, threads // team), threads)
    experts = p.offsets.numel() if is_grouped else 1
    pack = compiler.struct_of("quantize_scaled_rows.cu").packer(rows=rows, columns=columns, experts=experts)
    new_qdata, new_scale = allocator(device, (rows, columns), p.dtype), allocator(device, (rows, 1), torch.float32)

    def run(call: QuantizeScaledRows) -> tuple[Tensor, Tensor]:
        qdata, scale = new_qdata(), new_scale()
        arguments = pack(
            x=call.x.data_ptr(),
            factors=call.factors.data_ptr(),
            offsets=address(call.offsets),
            codes=qdata.data_ptr(),
            scale=scale.data_ptr(),
        )
        launch(arguments)
        return qdata, scale

    return run


KERNEL = Kernel("cuda_quantize_scaled_rows", refusal, plan)
