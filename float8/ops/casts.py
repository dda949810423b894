"""The operators that round to fp8 and back."""

import math
from typing import Any

import torch
from torch import Tensor

from float8 import reference
from float8.kernels import casts
from float8.kernels.runtime.device import is_capturing
from float8.ops.library import operator, per_matrix
from float8.recipe import Block, format_of, grid_shape


def check_scale(values: Tensor, scale: Tensor, block: Block) -> None:
    wanted = grid_shape(values.shape, block)
    if (scale.shape, scale.dtype, scale.device) != (wanted, torch.float32, values.device):
        raise RuntimeError(
            f"scale must be {list(wanted)} of torch.float32 on {values.device}, "
            f"but is {list(scale.shape)} of {scale.dtype} on {scale.device}"
        )


def _check_seed(seed: Tensor | None, device: torch.device) -> None:
    if seed is not None and (seed.shape, seed.dtype, seed.device) != ((), torch.int64, device):
        raise RuntimeError(f"seed must be a torch.int64 scalar on {device}")


def require_finite(scale: Tensor, subject: str) -> None:
    # A graph capture cannot wait for the answer. There the scale stays NaN, and so does every product.
    if not is_capturing(scale.device) and not scale.isfinite().all():
        raise ValueError(f"{subject} holds NaN or inf, which an fp8 weight cannot store")


def _fake_quantize(values: Tensor, dtype: torch.dtype, rows: int, columns: int, *args: Any) -> tuple[Tensor, Tensor]:
    scale = values.new_empty(grid_shape(values.shape, (rows, columns)), dtype=torch.float32)
    return values.new_empty(values.shape, dtype=dtype), scale


@operator(
    "quantize(Tensor values, ScalarType dtype, int block_rows, int block_columns, float? amax_min, float? amax_max, "
    "Tensor? old_scale, Tensor? seed) -> (Tensor, Tensor)",
    _fake_quantize,
)
def quantize(
    values: Tensor,
    dtype: torch.dtype,
    block_rows: int,
    block_columns: int,
    amax_min: float | None,
    amax_max: float | None,
    old_scale: Tensor | None,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns data and scales. A seed makes it round stochastically, and an `old_scale` makes it move few values."""
    block, bounds = (block_rows, block_columns), (amax_min or 0.0, amax_max or math.inf)
    format_of(dtype)
    _check_seed(seed, values.device)
    if old_scale is not None:
        check_scale(values, old_scale, block)

    def one_matrix(position: int, matrix: Tensor, old_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        if seed is None and old_scale is None:
            return casts.quantize(matrix, block, dtype, *bounds)
        amax = reference.block_amax(matrix, block)
        if old_scale is None:
            scale = reference.scale_for(amax, dtype, *bounds)
        else:
            scale = reference.refitted_scale(old_scale, amax, dtype)
        rounding = (
            reference.round_nearest if seed is None else casts.stochastic_rounding(seed, position * matrix.numel())
        )
        return reference.encode(matrix, scale, block, dtype, rounding), scale

    qdata, scale = per_matrix(one_matrix, lambda: _fake_quantize(values, dtype, *block), values, old_scale)
    require_finite(scale, "the tensor")
    return qdata, scale


def _fake_dequantize(qdata: Tensor, scale: Tensor, block_rows: int, block_columns: int, dtype: torch.dtype) -> Tensor:
    return qdata.new_empty(qdata.shape, dtype=dtype)


@operator(
    "dequantize(Tensor qdata, Tensor scale, int block_rows, int block_columns, ScalarType dtype) -> Tensor",
    _fake_dequantize,
)
def dequantize(qdata: Tensor, scale: Tensor, block_rows: int, block_columns: int, dtype: torch.dtype) -> Tensor:
    block = (block_rows, block_columns)
    format_of(qdata.dtype)
    check_scale(qdata, scale, block)
    return per_matrix(
        lambda _, qdata, scale: [casts.dequantize(qdata, scale, block, dtype)],
        lambda: [_fake_dequantize(qdata, scale, *block, dtype)],
        qdata,
        scale,
    )[0]


@operator(
    "stochastic_round(Tensor x, ScalarType dtype, Tensor seed) -> Tensor",
    lambda x, dtype, seed: x.new_empty(x.shape, dtype=dtype),
)
def stochastic_round(x: Tensor, dtype: torch.dtype, seed: Tensor) -> Tensor:
    format_of(dtype)
    _check_seed(seed, x.device)
    return casts.stochastic_round(x, dtype, seed)


def _fake_merge_lora(qdata: Tensor, scale: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return qdata.new_empty(qdata.shape), scale.new_empty(scale.shape)


@operator(
    "merge_lora(Tensor qdata, Tensor scale, int block_rows, int block_columns, Tensor[] ups, Tensor[] downs, "
    "float[] strengths, Tensor seed) -> (Tensor, Tensor)",
    _fake_merge_lora,
)
def merge_lora(
    qdata: Tensor,
    scale: Tensor,
    block_rows: int,
    block_columns: int,
    ups: list[Tensor],
    downs: list[Tensor],
    strengths: list[float],
    seed: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merges sum(strength * up @ down) into data and scales, for ups [..., N, rank] and downs [..., rank, K]."""
    block = (block_rows, block_columns)
    format_of(qdata.dtype)
    check_scale(qdata, scale, block)
    _check_seed(seed, qdata.device)
    for up, down in zip(ups, downs, strict=True):
        fits = up.shape[:-1] == qdata.shape[:-1] and down.shape == (*qdata.shape[:-2], up.shape[-1], qdata.shape[-1])
        if not fits or not up.device == down.device == qdata.device:
            raise RuntimeError(
                f"up {list(up.shape)} @ down {list(down.shape)} must be {list(qdata.shape)} on {qdata.device}"
            )

    def one_matrix(position: int, qdata: Tensor, scale: Tensor, *factors: Tensor) -> tuple[Tensor, Tensor]:
        adapters = list(zip(factors[: len(ups)], factors[len(ups) :], strengths, strict=True))
        return casts.merge_lora(qdata, scale, block, adapters, seed, position * qdata.numel())

    merged = per_matrix(one_matrix, lambda: _fake_merge_lora(qdata, scale), qdata, scale, *ups, *downs)
    require_finite(merged[1], "the merged weight")
    return merged


def seed_tensor(seed: int | None, device: torch.device) -> Tensor:
    """Seeds are tensors so that compiled code and CUDA graphs draw a new one each time that they run."""
    if seed is None:
        return torch.randint(2**62, (), dtype=torch.int64, device=device)
    if isinstance(seed, bool) or not isinstance(seed, int) or not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must be None or an integer that fits 64 bits, not {seed!r}")
    return torch.full((), seed - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device)
