"""The two passes of a merge: grow_scales.cu and merge_lora.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8.kernels.cuda import compiler
from float8.kernels.cuda.runtime import prepared_launch
from float8.kernels.device import describe
from float8.kernels.kernel import Kernel, aligned
from float8.recipe import Block, count_blocks
from float8.reference import Adapter

_THREADS = 128
_LARGEST_SIZE = 2**30
_MOST_ADAPTERS = 64


def refusal(qdata: Tensor, adapters: Sequence[Adapter]) -> str | None:
    if reason := compiler.refusal(describe(qdata.device)):
        return reason
    if qdata.numel() == 0 or max(qdata.shape) > _LARGEST_SIZE:
        return "takes between 1 and 2^30 rows and columns"
    return None if 0 < len(adapters) <= _MOST_ADAPTERS else f"takes between 1 and {_MOST_ADAPTERS} adapters"


def _own_rows(several: bool, is_aligned: bool) -> int:
    """As many as a thread's registers hold."""
    return 8 if is_aligned and not several else 4


def variants(
    dense: torch.dtype, fp8: torch.dtype, block: Block, several: bool, is_aligned: bool
) -> tuple[compiler.Variant, compiler.Variant]:
    """The two passes."""
    block_rows, block_columns = (min(size or _LARGEST_SIZE, _LARGEST_SIZE) for size in block)
    shared: dict[str, int | torch.dtype] = {"DENSE": dense, "FP8": fp8, "ALIGNED": is_aligned}
    shared |= {"BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": block_columns}
    rounding = compiler.variant("merge_lora", **shared, OWN_ROWS=_own_rows(several, is_aligned), SEVERAL=several)
    return compiler.variant("grow_scales", **shared), rounding


def merge_lora(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    rows, columns = qdata.shape
    dtypes = {factor.dtype for adapter in adapters for factor in adapter[:2]}
    dense = dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32
    adapters = [(up.to(dense).contiguous(), aligned(down.to(dense)), strength) for up, down, strength in adapters]
    qdata, scale = aligned(qdata), scale.contiguous()
    new_qdata, new_scale = torch.empty_like(qdata), scale.clone()

    tensors = {"codes": qdata, "scale": scale, "new_codes": new_qdata, "new_scale": new_scale, "seed": seed}
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    sizes = {"rows": rows, "columns": columns, "grid_columns": scale.shape[1], "adapter_count": len(adapters)}
    arguments = compiler.struct_of("lora.cuh").pack(**addresses, **sizes, first_index=first_index)
    for up, down, strength in adapters:
        factors = {"up": up.data_ptr(), "down": down.data_ptr()}
        arguments += compiler.struct_of("lora.cuh", "Adapter").pack(**factors, rank=len(down), strength=strength)
    several, is_aligned = len(adapters) > 1, (columns | block[1] | first_index) % 8 == 0
    tiles = (32, 1024), (8 * _own_rows(several, is_aligned), 128)
    for kernel, tile in zip(variants(dense, qdata.dtype, block, several, is_aligned), tiles, strict=True):
        blocks = count_blocks(rows, tile[0]) * count_blocks(columns, tile[1])
        prepared_launch(kernel, describe(qdata.device), blocks, _THREADS)(arguments)
    return new_qdata, new_scale


KERNEL = Kernel("cuda_merge_lora", refusal, merge_lora)
