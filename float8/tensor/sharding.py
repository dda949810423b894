"""How FSDP2, DTensor and torch.distributed.checkpoint cut a weight into shards, with every byte kept.

Where shard boundaries fall inside blocks, all shards get the same finer blocks, so that every rank has one layout.
torch makes shards with `chunk`, `new_zeros` and `pad`, and has no hook for a subclass. So in a process group `chunk`
gives `_Shard`s, whose sizes are `_ShardLength`s, and these types tell the other handlers what they are asked for.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from float8.recipe import WHOLE, Block, grid_shape
from float8.reference import SMALLEST_SCALE
from float8.tensor import views
from float8.tensor.base import UNCUT, Float8ConvWeight, Float8Tensor, wrap
from float8.tensor.requantizing import rank_count
from float8.tensor.scratch import is_scratch
from float8.tensor.views import handles_fp8, stored_dim
from float8.tensor.wrapper import FUNCTIONS, OPERATORS, handles, is_tracing
from float8.tensor.writes import replace_values

aten = torch.ops.aten


def shard_block(w: Float8Tensor, dim: int, length: int) -> Block:
    """Returns the largest block, as it is stored, that no boundary between shards of this length runs through."""
    block, axis = list(w._block), stored_dim(w, dim)
    if axis >= -2 and block[axis] != WHOLE and length < w.shape[dim]:
        block[axis] = math.gcd(block[axis], length)
        if 0 < math.prod(block) < min(4, math.prod(w._block)):
            raise ValueError(
                f"a weight {list(w.shape)} with granularity {w.recipe.granularity!r} cannot be sharded in pieces of "
                f"{length} along dimension {dim % w.ndim}: they cut its blocks down to {block[0]} x {block[1]}, and "
                "the scales would outweigh the data. Use granularity='row', or pieces that hold whole blocks"
            )
    return block[0], block[1]


def with_block(w: Float8Tensor, block: Block) -> Float8Tensor:
    """Returns the same values with finer blocks."""
    layout = w._layout._replace(recipe=w._recipe_with(block), window=UNCUT)
    return wrap(w._shown(w._qdata), w._regridded(block), w._input_scale, layout)


def zeros(like: Float8Tensor, shape: Any, block: Block) -> Float8Tensor:
    """Returns a weight of zeros with `like`'s recipe and layout."""
    stored = (*shape[:-2], shape[-1], shape[-2]) if like._layout.transposed else tuple(shape)
    qdata = torch.zeros(stored, dtype=torch.uint8, device=like.device).view(like._qdata.dtype)
    scale = like._scale.new_full(grid_shape(stored, block), SMALLEST_SCALE)
    input_scale = like._input_scale
    if input_scale is not None:
        input_scale = input_scale.clone() if like.ndim == 2 else scale.new_full((*shape[:-2], 1, 1), math.nan)
    recipe = like._recipe_with(block, [max(sizes) for sizes in zip(stored, like._qdata.shape, strict=True)])
    return wrap(qdata, scale, input_scale, like._layout._replace(recipe=recipe, window=UNCUT))


def padded(w: Float8Tensor, dim: int, length: int) -> Float8Tensor:
    """Appends zeros to the weight, up to `length` along `dim`."""
    if w.shape[dim] == length:
        return w._without_window()
    shape = list(w.shape)
    shape[dim] = length
    result = zeros(w, shape, w._block)
    views.slice_(result, dim, 0, w.shape[dim]).copy_(w)
    return result


class _ShardLength(int):
    """An element of a shard's `size()`. FSDP2 asks a weight for zeros of that size, and copies the shard into them."""

    def __reduce__(self) -> tuple:
        return int, (int(self),)


class _Shard(Float8Tensor):
    """A view, like any piece of a weight. Its copies get the blocks that suit all the pieces."""

    _cut: tuple[Float8Tensor, int, int]  # the whole, the dimension, and the length of the first piece

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(map(_ShardLength, self.shape)) if dim is None else self.shape[dim]

    def detach(self) -> Tensor:
        """Detaches, and keeps the type as `nn.Parameter` insists.

        A piece that becomes a weight is a plain one from then on.
        """
        self.__class__ = Float8Tensor  # type: ignore[assignment]
        del self._cut
        return self.detach()

    def _without_window(self) -> Float8Tensor:
        return with_block(self, shard_block(*self._cut))


def _may_be_shards(w: Tensor, size: int, dim: int) -> bool:
    return not is_tracing() and size > 0 and 0 < w.shape[dim] <= size * rank_count()


_split_into_views = OPERATORS[aten.split.Tensor]


@handles_fp8(aten.split.Tensor)
def _split(w: Float8Tensor, size: int, dim: int = 0) -> Any:
    pieces = _split_into_views(w, size, dim)
    if _may_be_shards(w, size, dim):
        for piece in pieces:
            piece.__class__, piece._cut = _Shard, (w._without_window()._with(), dim, size)
    return pieces


@handles(Float8ConvWeight._operators, aten.split.Tensor)
def _refuse_to_shard(w: Float8ConvWeight, size: int, dim: int = 0) -> Any:
    if _may_be_shards(w, size, dim):
        raise ValueError(
            f"fp8 convolution weights such as this {list(w.shape)} cannot be sharded; leave them dense. "
            "To split one for another purpose, take its dequantize()"
        )
    return NotImplemented


@handles(FUNCTIONS, Tensor.new_zeros)
def _new_zeros(w: Any, *args: Any, **options: Any) -> Any:
    shape = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else ()
    if options or not any(isinstance(length, _ShardLength) for length in shape) or len(shape) != w.ndim:
        return NotImplemented
    w, shape = w._without_window(), [int(length) for length in shape]
    dim = next((dim for dim in range(w.ndim) if shape[dim] != w.shape[dim]), 0)
    return zeros(w, shape, shard_block(w, dim, shape[dim]) if shape[dim] else w._block)


@handles_fp8(aten.constant_pad_nd.default)
def _pad(w: Float8Tensor, pad: list[int], value: float = 0) -> Any:
    """Pads a local tensor, as DTensor does before a collective. Those have no type of their own."""
    adds_zeros_at_the_end = pad and not value and not any(pad[:-1]) and pad[-1] > 0
    if not adds_zeros_at_the_end or rank_count() < 2 or isinstance(w, nn.Parameter) or is_scratch():
        return NotImplemented
    dim = -len(pad) // 2
    return padded(w._without_window(), dim, w.shape[dim] + pad[-1])


@handles(FUNCTIONS, Tensor.is_contiguous)
def _is_contiguous(w: Float8Tensor, *args: Any, **kwargs: Any) -> Any:
    """Calls a transposed parameter contiguous, or FSDP2 would refuse it. Its fp8 data takes any view."""
    is_transposed_parameter = w._layout.transposed and w._is_param and not (args or kwargs)
    return True if is_transposed_parameter and rank_count() else NotImplemented


class _CheckpointTarget(Float8Tensor):
    """What torch.distributed.checkpoint narrows to each saved shard, and then copies that shard into.

    A block that two saved shards share cannot take the first one's scale while the rest of it holds old values. So
    once all shards are in, those that cut through blocks are cleared and copied again, which then rounds nothing.
    """

    _whole: Float8Tensor
    _corner: tuple[int, ...]

    @staticmethod
    def of(part: Any, whole: Float8Tensor, corner: tuple[int, ...]) -> "_CheckpointTarget":
        part.__class__, part._whole, part._corner = _CheckpointTarget, whole, corner
        return part

    def detach(self) -> Tensor:
        return self

    def narrow(self, dim: int, start: Any, length: Any) -> Tensor:  # type: ignore[override]
        corner = tuple(offset + start * (axis == dim) for axis, offset in enumerate(self._corner))
        return self.of(self._with().narrow(dim, start, length), self._whole, corner)

    def copy_(self, source: Tensor, non_blocking: bool = False) -> Tensor:  # type: ignore[override]
        replace_values(part := self._with(), source)
        arrived = self._whole.__dict__.setdefault("_arrived", {})
        is_inexact = isinstance(source, Float8Tensor) and self._layout.window != UNCUT
        arrived[self._corner] = (part, source if is_inexact else None)
        if sum(part.numel() for part, _ in arrived.values()) >= self._whole.numel():
            again = [pair for pair in self._whole.__dict__.pop("_arrived").values() if pair[1] is not None]
            for part, _ in again:
                part.zero_()
            for part, source in again:
                part.copy_(source)
        return self


def _get_tensor_shard(w: Float8Tensor, index: Any) -> Tensor:
    return w if isinstance(w, Float8ConvWeight) else _CheckpointTarget.of(w._with(), w, (0,) * w.ndim)


Float8Tensor.__get_tensor_shard__ = _get_tensor_shard  # type: ignore[attr-defined]
