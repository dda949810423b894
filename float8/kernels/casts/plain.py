"""Dequantizing in a few of torch's own operators, for accelerators that the package's kernels do not reach."""

import functools
import itertools

import torch
from torch import Tensor

from float8 import reference
from float8.kernels.casts.problems import Dequantize
from float8.kernels.kernel import bounded, torch_kernel
from float8.recipe import Block

_LOOKUPS_AT_ONCE = 2**24  # their indices take four bytes each


def dequantize(qdata: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """Dequantizes in plain torch. Every dense dtype holds the codes exactly, and the scale multiplies in float32."""
    dense = look_up(qdata, dtype) if qdata.is_mps else qdata.to(dtype, memory_format=torch.contiguous_format)
    stretches = map(_stretches, qdata.shape, bounded(block, qdata.shape))
    for (rows, grid_rows), (columns, grid_columns) in itertools.product(*stretches):
        scales = scale[grid_rows, None, grid_columns, None]
        dense[rows, columns].unflatten(1, (scales.shape[2], -1)).unflatten(0, (len(scales), -1)).mul_(scales)
    return dense


def _stretches(size: int, side: int) -> list[tuple[slice, slice]]:
    """Returns the whole blocks along one dimension and then the short one, each in the matrix and in its grid."""
    whole, rest = divmod(size, side)
    return [(slice(whole * side), slice(whole)), (slice(whole * side, size), slice(whole, None))][: 1 + bool(rest)]


def look_up(qdata: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantizes through a table, for devices on which torch cannot cast from fp8."""
    table, dense = _values(qdata.dtype, dtype, qdata.device), torch.empty(qdata.shape, dtype=dtype, device=qdata.device)
    step = max(1, _LOOKUPS_AT_ONCE // qdata.shape[1])
    for codes, values in zip(qdata.view(torch.uint8).split(step), dense.split(step), strict=True):
        torch.index_select(table, 0, codes.int().flatten(), out=values.view(-1))
    return dense


@functools.cache
def _values(fp8: torch.dtype, dtype: torch.dtype, device: torch.device) -> Tensor:
    return reference.decode(torch.arange(256, dtype=torch.uint8, device="cpu").view(fp8)).to(device, dtype)


def _refusal(p: Dequantize) -> str | None:
    if p.qdata.device.handle.type == "cpu":
        return "needs an accelerator: a CPU wants pieces that stay in its cache"
    return None if p.qdata.numel() else "the matrix is empty"


DEQUANTIZE = torch_kernel("torch_dequantize", dequantize, _refusal)
