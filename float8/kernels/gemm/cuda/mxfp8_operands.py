"""Launches mxfp8_operands.cu."""

import torch

from float8.kernels.gemm.mxfp8 import E4M3, MX, Conversion, Converted
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.recipe import count_blocks

_THREADS = 256


def _padded_sizes(p: Conversion) -> tuple[int, int, int]:
    """Returns the rows of x and of the weight, and the groups in each, in whole tiles of exponents."""
    n, groups = p.scale.shape
    return 128 * count_blocks(p.x.shape[0], 128), 128 * count_blocks(n, 128), 4 * count_blocks(groups, 4)


def refusal(p: Conversion) -> str | None:
    if reason := compiler.refusal(p.x.device):
        return reason
    if p.x.dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 or float16, not {p.x.dtype}"
    if p.x.strides != (MX[1] * p.scale.shape[1], 1) or p.x.shape[1] != p.x.strides[0] or not p.x.is_aligned:
        return "needs a contiguous x in the weight's groups, which starts on a 16-byte boundary"
    m, n, groups = _padded_sizes(p)
    fits = min(m, n, groups) > 0 and max(m, n) * groups < 2**31
    return None if fits else "takes between 1 and 2^31 groups of each operand"


def plan(p: Conversion) -> Run:
    device, m, (n, groups) = p.x.device, p.x.shape[0], p.scale.shape
    padded_m, padded_n, padded_groups = _padded_sizes(p)
    x_blocks, weight_blocks = 4 * padded_m * padded_groups // _THREADS, 32 * padded_n // _THREADS
    launch = Launch(compiler.variant("mxfp8_operands", DENSE=p.x.dtype), device, x_blocks + weight_blocks, _THREADS)
    pack = compiler.struct_of("mxfp8_operands.cu").packer(
        scale_row_stride=p.scale.strides[0],
        scale_column_stride=p.scale.strides[1],
        m=m,
        n=n,
        groups=groups,
        padded_groups=padded_groups,
        x_blocks=x_blocks,
    )
    allocators = (
        allocator(device, p.x.shape, E4M3),
        allocator(device, (m, groups), torch.float32),
        allocator(device, (padded_m, padded_groups // 4), torch.int32),
        allocator(device, (padded_n, padded_groups // 4), torch.int32),
        allocator(device, (n,), torch.int32),
    )

    def run(call: Conversion) -> Converted:
        results = Converted(*(allocate() for allocate in allocators))
        addresses = {field: result.data_ptr() for field, result in results._asdict().items()}
        launch(pack(x=call.x.data_ptr(), scale=call.scale.data_ptr(), **addresses))
        return results

    return run


KERNEL = Kernel("cuda_mxfp8_operands", refusal, plan)
