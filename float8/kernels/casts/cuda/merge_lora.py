"""Launches the two passes of a merge: grow_scales.cu and merge_lora.cu."""

import torch
from torch import Tensor

from float8.kernels.casts.problems import MergeLora
from float8.kernels.kernel import Kernel, Run, aligned
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import Launch, allocator
from float8.kernels.runtime.device import describe
from float8.recipe import count_blocks

_THREADS = 128
_LARGEST_SIZE = 2**30
_MOST_ADAPTERS = 64


def refusal(p: MergeLora) -> str | None:
    if reason := compiler.refusal(p.qdata.device):
        return reason
    if p.qdata.numel() == 0 or max(p.qdata.shape) > _LARGEST_SIZE:
        return "takes between 1 and 2^30 rows and columns"
    return None if 0 < len(p.adapters) <= _MOST_ADAPTERS else f"takes between 1 and {_MOST_ADAPTERS} adapters"


def _factors_dtype(p: MergeLora) -> torch.dtype:
    dtypes = {factor.dtype for adapter in p.adapters for factor in adapter[:2]}
    return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32


def plan_passes(p: MergeLora) -> tuple[Launch, Launch]:
    (rows, columns), has_several = p.qdata.shape, len(p.adapters) > 1
    is_aligned = (columns | p.block[1] | p.first_index) % 8 == 0
    own_rows = 8 if is_aligned and not has_several else 4  # as many as a thread's registers hold
    block_rows, block_columns = (min(size or _LARGEST_SIZE, _LARGEST_SIZE) for size in p.block)

    def launch(name: str, tile: tuple[int, int], **macros: int) -> Launch:
        macros |= {"ALIGNED": is_aligned, "BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": block_columns}
        variant = compiler.variant(name, DENSE=_factors_dtype(p), FP8=p.qdata.dtype, **macros)
        return Launch(variant, p.qdata.device, count_blocks(rows, tile[0]) * count_blocks(columns, tile[1]), _THREADS)

    growing = launch("grow_scales", (32, 1024))
    return growing, launch("merge_lora", (8 * own_rows, 128), OWN_ROWS=own_rows, SEVERAL=has_several)


class PreparedMerge:
    """All of a merge that stays the same from one load of a weight to the next."""

    def __init__(self, call: MergeLora, passes: tuple[Launch, Launch]) -> None:
        qdata, scale, _, factors, seed, first_index = call
        dense, (rows, columns) = _factors_dtype(call), qdata.shape
        adapters = [(up.to(dense).contiguous(), aligned(down.to(dense)), strength) for up, down, strength in factors]
        self._kept_alive = adapters, seed
        self._grow_scales, self._round = passes
        self._new_qdata = allocator(describe(qdata.device), (rows, columns), qdata.dtype)

        sizes = {"rows": rows, "columns": columns, "grid_columns": scale.shape[1], "adapter_count": len(adapters)}
        self._pack = compiler.struct_of("lora.cuh").packer(**sizes, seed=seed.data_ptr(), first_index=first_index)
        pack_adapter = compiler.struct_of("lora.cuh", "Adapter").pack
        self._packed_adapters = b"".join(
            pack_adapter(up=up.data_ptr(), down=down.data_ptr(), rank=len(down), strength=strength)
            for up, down, strength in adapters
        )

    def __call__(self, qdata: Tensor, scale: Tensor, grown_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Merges into a weight. The scale that an earlier call gave for the same weight spares the first pass."""
        qdata, scale, new_qdata = aligned(qdata), scale.contiguous(), self._new_qdata()
        new_scale = scale.clone() if grown_scale is None else grown_scale
        arguments = self._pack(
            codes=qdata.data_ptr(),
            scale=scale.data_ptr(),
            new_codes=new_qdata.data_ptr(),
            new_scale=new_scale.data_ptr(),
        )
        arguments += self._packed_adapters
        if grown_scale is None:
            self._grow_scales(arguments)
        self._round(arguments)
        return new_qdata, new_scale


def plan(p: MergeLora) -> Run:
    passes = plan_passes(p)
    return lambda call: PreparedMerge(call, passes)(call.qdata, call.scale)


KERNEL = Kernel("cuda_merge_lora", refusal, plan)
