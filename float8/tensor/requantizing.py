"""How the result of a write is rounded: an update stochastically, and a replacement to nearest.

Rounding to nearest would undo most of a small update. `w.copy_(w + delta)` and `w[rows] += delta` look like
replacements, and only their values show that they are updates. This is an operator so that compiled code sees them.
"""

from typing import Any

import torch
from torch import Tensor

from float8 import ops, reference
from float8.kernels.runtime.device import is_capturing
from float8.recipe import FORMATS, Block
from float8.tensor.write_history import HISTORY, Noise, sketch, slack_of

# Copied values are an update if this share of those that change move by less than half their size. That holds for a
# random update up to the weight's own norm, so a large one can be taken off again too. Unrelated values reach a fifth.
_SHARE_NEAR = 0.3


def as_words(tensor: Tensor) -> Tensor:
    """Returns a plain tensor's bytes as int64, whose sums come out the same on every device."""
    codes = tensor.contiguous().view(-1).view(torch.uint8)
    if codes.storage_offset() % 8 or len(codes) % 8:
        codes = torch.nn.functional.pad(codes, (0, 8 - len(codes) % 8))
    return codes.view(torch.int64)


def _fake_requantize(values: Tensor, qdata: Tensor, scale: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return qdata.new_empty(qdata.shape), scale.new_empty(scale.shape)


@ops.operator(
    "requantize(Tensor values, Tensor qdata, Tensor scale, int block_rows, int block_columns, "
    "ScalarType? copied_dtype, bool covers_all, Tensor seed) -> (Tensor, Tensor)",
    _fake_requantize,
)
def requantize(
    values: Tensor,
    qdata: Tensor,
    scale: Tensor,
    block_rows: int,
    block_columns: int,
    copied_dtype: torch.dtype | None,
    covers_all: bool,
    seed: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the data and scales of a weight that is to hold `values`.

    Args:
        copied_dtype: the dtype in which the values were copied in, or None if they were computed from the old ones.
        covers_all: whether the write covers every block in full, so that a replacement can start from new scales.
    """
    block, values = (block_rows, block_columns), values.float()
    if is_capturing(values.device):  # nothing can wait to look at the values, and this is right on average for any
        return _round_stochastically(values, qdata, scale, block, Noise(seed))
    old = ops.dequantize(qdata, scale, *block, torch.float32)
    if copied_dtype is not None:
        changed = (values != old) & (values != old.to(copied_dtype))
        if not changed.any():  # as when DDP copies a weight's own values back
            return qdata.clone(memory_format=torch.contiguous_format), scale.clone(
                memory_format=torch.contiguous_format
            )
        nearest = ops.quantize(values, qdata.dtype, *block, None, None, None if covers_all else scale, None)
        if not _is_update(values, old, changed):
            return nearest
        moves_most = 2 * changed.sum() > old.count_nonzero()
        if covers_all and moves_most and _loses_nothing(nearest, values, qdata, scale, block, copied_dtype):
            return nearest
        values = _without_noise_of(copied_dtype, values, qdata, scale, block)
    return _update(values, old, qdata, scale, block, copied_dtype, seed)


def _is_update(values: Tensor, old: Tensor, changed: Tensor) -> bool:
    near = ((values - old).abs_() < old.abs().div_(2)) & changed
    return bool(near.sum() > _SHARE_NEAR * changed.sum())


def _loses_nothing(
    nearest: tuple[Tensor, Tensor],
    values: Tensor,
    qdata: Tensor,
    scale: Tensor,
    block: Block,
    copied_dtype: torch.dtype,
) -> bool:
    """Tells whether the weight was quantized from these values, or new scales would hold them as they are."""
    if torch.equal(nearest[1], scale) and torch.equal(nearest[0].view(torch.uint8), qdata.view(torch.uint8)):
        return True
    error = ops.dequantize(*nearest, *block, torch.float32).sub_(values).abs_()
    precision = max(torch.finfo(copied_dtype).eps, torch.finfo(torch.float32).eps)
    return bool((error <= values.abs().mul_(2 * precision)).all())


def _without_noise_of(copied_dtype: torch.dtype, values: Tensor, qdata: Tensor, scale: Tensor, block: Block) -> Tensor:
    """Removes the error that an fp8 value gains on its way through 16 bits, which is no update."""
    nearest = ops.quantize(values, qdata.dtype, *block, None, None, scale, None)
    exact = ops.dequantize(*nearest, *block, torch.float32)
    return torch.where(exact.to(copied_dtype) == values, exact, values)


def _update(
    values: Tensor,
    old: Tensor,
    qdata: Tensor,
    scale: Tensor,
    block: Block,
    copied_dtype: torch.dtype | None,
    seed: Tensor,
) -> tuple[Tensor, Tensor]:
    before, update = sketch(old), sketch(values - old)
    slack = slack_of(before, update, copied_dtype)
    with HISTORY.lock:
        undone = HISTORY.undone_by(before, update, slack)
        if undone is not None:
            noise = HISTORY.mirror_of(undone)
        elif rank_count() > 1:
            # Ranks have random states of their own, but replicas get the same values.
            noise = Noise(as_words(values).sum() + (HISTORY.count_without_effect(before, update) << 40))
        else:
            noise = Noise(seed)
        result = _round_stochastically(values, qdata, scale, block, noise)
        HISTORY.record(before, update, sketch(ops.dequantize(*result, *block, torch.float32)), slack, noise, undone)
    return result


def rank_count() -> int:
    """Returns the size of this process's group, or 0 without one."""
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 0


def _round_stochastically(
    values: Tensor, qdata: Tensor, scale: Tensor, block: Block, noise: Noise
) -> tuple[Tensor, Tensor]:
    def one_matrix(position: int, matrix: Tensor, old_scale: Tensor) -> tuple[Tensor, Tensor]:
        def rounding(chunk: Tensor, fp8: torch.dtype, first_index: int) -> Tensor:
            seed = noise.seed.to(chunk.device) + (position * matrix.numel() + first_index)
            return _round_up_or_down(chunk, fp8, Noise(seed, noise.is_mirrored))

        new_scale = reference.refitted_scale(old_scale, reference.block_amax(matrix, block), qdata.dtype)
        return reference.encode(matrix, new_scale, block, qdata.dtype, rounding), new_scale

    result = ops.per_matrix(one_matrix, lambda: _fake_requantize(values, qdata, scale), values, scale)
    ops.require_finite(result[1], "the tensor")
    return result


def _round_up_or_down(values: Tensor, fp8: torch.dtype, noise: Noise) -> Tensor:
    """Rounds at random. Up is toward +inf and not away from zero, so that a change of sign is mirrored too."""
    fmt = FORMATS[fp8]
    values = values.clamp(-fmt.largest, fmt.largest)
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0 ** (1 - fmt.exponent_bias))
    step_at_one = 2.0**-fmt.mantissa_bits
    step = binade.mul_(step_at_one)
    steps = values / step
    lower = steps.floor()
    fraction = steps.sub_(lower)
    # A value at this fraction of the way from 1 to its neighbour leaves 1 with just that chance.
    chance = 1 - fraction if noise.is_mirrored else fraction
    drawn = ops.stochastic_round(chance.mul_(step_at_one).add_(1), fp8, noise.seed)
    left_one = drawn.view(torch.uint8) != fmt.exponent_bias << fmt.mantissa_bits
    goes_up = ~left_one if noise.is_mirrored else left_one
    return reference.round_nearest(lower.add_(goes_up).mul_(step).copysign_(values), fp8)
