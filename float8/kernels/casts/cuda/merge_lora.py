"""The two passes of a merge: grow_scales.cu and merge_lora.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8.kernels.kernel import Kernel, aligned
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import allocator, prepared_launch
from float8.kernels.runtime.device import describe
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


class PreparedMerge:
    """All of a merge that stays the same from one load of a weight to the next."""

    def __init__(
        self, qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[Adapter], seed: Tensor, first_index: int
    ) -> None:
        device, (rows, columns) = describe(qdata.device), qdata.shape
        dtypes = {factor.dtype for adapter in adapters for factor in adapter[:2]}
        dense = dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32
        adapters = [(up.to(dense).contiguous(), aligned(down.to(dense)), strength) for up, down, strength in adapters]
        self._kept_alive = adapters, seed
        self._new_qdata = allocator(device, (rows, columns), qdata.dtype)

        sizes = {"rows": rows, "columns": columns, "grid_columns": scale.shape[1], "adapter_count": len(adapters)}
        self._pack = compiler.struct_of("lora.cuh").packer(**sizes, seed=seed.data_ptr(), first_index=first_index)
        pack_adapter = compiler.struct_of("lora.cuh", "Adapter").pack
        self._packed_adapters = b"".join(
            pack_adapter(up=up.data_ptr(), down=down.data_ptr(), rank=len(down), strength=strength)
            for up, down, strength in adapters
        )
        several, is_aligned = len(adapters) > 1, (columns | block[1] | first_index) % 8 == 0
        tiles = (32, 1024), (8 * _own_rows(several, is_aligned), 128)
        self._grow_scales, self._round = (
            prepared_launch(kernel, device, count_blocks(rows, tile[0]) * count_blocks(columns, tile[1]), _THREADS)
            for kernel, tile in zip(variants(dense, qdata.dtype, block, several, is_aligned), tiles, strict=True)
        )

    def __call__(self, qdata: Tensor, scale: Tensor, grown_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The scale that an earlier call gave for the same weight spares the first pass."""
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


def merge_lora(
    qdata: Tensor, scale: Tensor, block: Block, adapters: Sequence[Adapter], seed: Tensor, first_index: int
) -> tuple[Tensor, Tensor]:
    return PreparedMerge(qdata, scale, block, adapters, seed, first_index)(qdata, scale)


KERNEL = Kernel("cuda_merge_lora", refusal, merge_lora)
