"""Writes land in the fp8 data, or raise and change nothing.

The op runs on a float32 copy of the blocks that it touches, and they are quantized again, as requantizing.py says.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from float8 import ops, reference
from float8._compat import _torch
from float8._compat._torch import tree_leaves, tree_map_only
from float8.recipe import DENSE_DTYPES, FORMATS, block_of
from float8.tensor.base import UNCUT, Float8Tensor, wrap
from float8.tensor.dense_view import DenseView, weight_from_bucket
from float8.tensor.reads import dequantized
from float8.tensor.requantizing import as_words, requantize
from float8.tensor.views import handles_fp8
from float8.tensor.wrapper import DEFAULTS, OPERATORS, Wrapper, handles, is_tracing

aten = torch.ops.aten

# What these write owes nothing to the old values, so it is rounded to nearest.
_FILLS = {aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
_PARTIAL_FILLS = {aten.masked_fill_, aten.index_fill_, aten.clamp_, aten.clamp_min_, aten.clamp_max_}
# These copy in values that may be an update or a replacement. Each has the name of the argument that holds them.
_COPIES = {
    aten.copy_: "src",
    aten.index_copy_: "source",
    aten.index_put_: "values",
    aten._index_put_impl_: "values",
}

_MOST_DOUBLINGS = 3  # of a scale in a copy. More would cost small values too much of their precision
_READ_ONLY = "_float8_read_only"  # an attribute of the storage of fp8 data, which all views share
_write_count = 0


def write_count() -> int:
    """Grows with each write to any fp8 tensor. torch's own versions miss those that go through `.data`."""
    return _write_count


def set_read_only(w: Float8Tensor, reason: str | None) -> None:
    """Makes writes to this memory raise with that reason, or with None allows them again."""
    setattr(w._qdata.untyped_storage(), _READ_ONLY, reason)


def read_only_reason(w: Float8Tensor) -> str | None:
    return None if is_tracing() else getattr(w._qdata.untyped_storage(), _READ_ONLY, None)


def refuse_if_read_only(w: Float8Tensor) -> None:
    if reason := read_only_reason(w):
        raise RuntimeError(reason)


def is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class _StagingBuffer:
    """The float32 values of a tensor that is being written to, and the way back into its fp8 data."""

    def __init__(self, target: Wrapper) -> None:
        self.view = target if isinstance(target, DenseView) else None
        if self.view is not None and self.view._reinterprets_bits:
            raise RuntimeError("cannot write to the bits of a dequantized Float8Tensor; its own bytes are in .qdata")
        self.weight: Float8Tensor = target._source if isinstance(target, DenseView) else target  # type: ignore[assignment]
        self.blocks = self.weight._with(window=UNCUT, transposed=False, columns=()).dequantize(torch.float32)
        self.shown = self.weight._as_seen(self.blocks)
        self.values = self.shown if self.view is None else self.view._replay(self.shown.clone())

    def finish(self) -> Tensor:
        """Returns the blocks, with all that was written to `values`."""
        weight = self.weight
        if self.view is not None:
            positions = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
            flat = self.shown.flatten().index_put([self.view._replay(positions).flatten()], self.values.flatten())
            self.shown.copy_(flat.view(weight.shape))
        return self.blocks

    @property
    def covers_all(self) -> bool:
        return self.view is None and self.weight._layout.window == UNCUT


def _store_nearest(w: Float8Tensor, blocks: Tensor, covers_all: bool) -> None:
    recipe, old_scale = w._layout.recipe, None if covers_all else w._scale
    _store(w, *ops.quantize(blocks, recipe.dtype, *block_of(recipe), None, None, old_scale, None))


def _store_requantized(w: Float8Tensor, blocks: Tensor, copied_dtype: torch.dtype | None, covers_all: bool) -> None:
    block, seed = block_of(w._layout.recipe), ops.seed_tensor(None, w.device)
    _store(w, *requantize(blocks, w._qdata, w._scale, *block, copied_dtype, covers_all, seed))


def has_same_bytes(inner: Tensor, part: Tensor) -> bool:
    return torch.equal(as_words(inner), as_words(part).to(inner.device))


def _store(w: Float8Tensor, *parts: Tensor, non_blocking: bool = False) -> None:
    if read_only_reason(w) and all(map(has_same_bytes, w._inner_tensors(), parts)):
        return  # DDP copies a weight's own values back
    refuse_if_read_only(w)
    for inner, part in zip(w._inner_tensors(), parts, strict=False):
        inner.copy_(part, non_blocking)
    note_write(w)


def note_write(w: Float8Tensor) -> None:
    """Tells all that depend on the weight's data or scales that they have changed."""
    global _write_count
    _write_count += 1
    if not is_tracing():
        # Autograd saves the inner tensors, and should notice that they changed.
        torch.autograd.graph.increment_version(w._inner_tensors())


@handles(DEFAULTS, "write")
def _write(op: Any, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip((argument.name for argument in _torch.schema_of(op).arguments), args, strict=False)) | kwargs
    written = [
        a.name for a in _torch.schema_of(op).arguments if a.alias_info and a.alias_info.is_write and a.name in named
    ]
    targets = [leaf for name in written for leaf in tree_leaves(named[name]) if isinstance(leaf, Wrapper)]
    if torch.Tag.inplace_view in op.tags or op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
        raise RuntimeError(f"{op} would change or share a Float8Tensor's storage; use an out-of-place op or copy_")
    if not targets:
        return op(*dequantized(args), **dequantized(kwargs))
    if len(targets) > 1:
        if op.overloadpacket.__name__.startswith("_foreach_") and written == ["self"]:
            for own in one_at_a_time(args):
                op(*own, **kwargs)
            return None
        raise RuntimeError(f"{op} cannot write to several Float8Tensors at once")

    target, packet = targets[0], op.overloadpacket
    if is_expanded(target) and packet not in (aten.fill_, aten.zero_):
        raise RuntimeError(
            f"{op} cannot write to an expanded Float8Tensor, whose elements share memory; clone it first"
        )
    staging = _StagingBuffer(target)

    def prepare(name: str) -> Any:
        if name in written:
            return tree_map_only(Wrapper, lambda _: staging.values, named[name])
        return tree_map_only(Tensor, _widened, dequantized(named[name], torch.float32))

    names = list(named)
    result = op(*map(prepare, names[: len(args)]), **{name: prepare(name) for name in kwargs})
    if staging.values.shape != target.shape:
        raise RuntimeError(f"{op} gives a result of shape {list(staging.values.shape)}, not {list(target.shape)}")

    if packet in _FILLS or packet in _PARTIAL_FILLS:
        _store_nearest(staging.weight, staging.finish(), staging.covers_all and packet in _FILLS)
    elif packet in _COPIES and not named.get("accumulate"):
        source = named[_COPIES[packet]]
        covers_all = staging.covers_all and _COPIES[packet] == "src"
        _store_requantized(staging.weight, staging.finish(), _precision_of(source), covers_all)
    else:
        _store_requantized(staging.weight, staging.finish(), None, False)
    return tree_map_only(Tensor, lambda tensor: target if tensor is staging.values else tensor, result)


def _precision_of(source: Tensor) -> torch.dtype:
    """Returns the dtype that limits how exactly these values can repeat a weight's own."""
    is_16_bits = source.dtype in (torch.bfloat16, torch.float16) and not isinstance(source, Wrapper)
    return source.dtype if is_16_bits else torch.float32


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def one_at_a_time(args: tuple) -> Iterator[list[Any]]:
    """Splits the arguments of an op on lists into those of one call for each tensor. An empty list stays empty.

    Tensors in a list may share blocks, so that one staging buffer would overwrite the other. And only one is ever
    held in float32.
    """
    for index in range(len(args[0])):
        yield [arg[index : index + 1] if isinstance(arg, list | tuple) else arg for arg in args]


def _batch_norm(
    op: Any, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    """Handles the ops that write to running statistics, though their schemas do not say so."""
    staged = dequantized((mean, variance))
    result = op(*dequantized((x, weight, bias)), *staged, training, *rest)
    for target, values in zip((mean, variance), staged, strict=True):
        if training and target is not values:
            target.copy_(values)
    return result


BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
for _op in BATCH_NORMS:
    OPERATORS[_op] = functools.partial(_batch_norm, _op)


def _scale_by(w: Float8Tensor, factor: Any, divides: bool = False) -> Any:
    """Multiplies by a positive number, which changes only the scales and rounds nothing again."""
    if isinstance(factor, Tensor) or not 0 < factor < float("inf") or w._layout.window != UNCUT:
        return NotImplemented
    scale = w._scale / factor if divides else w._scale * factor
    if not (is_tracing() or w.is_meta or (scale * torch.finfo(w._qdata.dtype).max).isfinite().all()):
        return NotImplemented
    _store(w, w._qdata, scale)
    return w


handles_fp8(aten.mul_.Tensor, aten.mul_.Scalar)(_scale_by)
handles_fp8(aten.div_.Tensor, aten.div_.Scalar)(functools.partial(_scale_by, divides=True))


@handles_fp8(aten.copy_.default)
def _copy(w: Float8Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if source.dtype in FORMATS:
        # Trainer resumes file by file, so a weight's data may come without its scales.
        if not torch.equal(source.view(torch.uint8).to(w.device), w._shown(w._qdata).view(torch.uint8)):
            raise RuntimeError(
                "fp8 data without its scales cannot be copied into a Float8Tensor. Read a checkpoint with "
                "float8.load or float8.load_, or widen the data with .float() if it has no scales"
            )
        return w
    if source.shape != w.shape:
        return NotImplemented
    if (received := weight_from_bucket(source, w.shape)) is not None:
        return copy_to_replica(w, received)
    if has_same_storage(w, source):
        _store(w, *source._without_window()._inner_tensors(), non_blocking=non_blocking)  # type: ignore[attr-defined]
        return w
    has_values = w.numel() and not (is_tracing() or w.is_meta or source.is_meta)
    if not (has_values and isinstance(source, Float8Tensor) and _copy_bytes(w, source)):
        if w._layout.window == UNCUT:
            values = source.dequantize(torch.float32) if isinstance(source, Wrapper) else source
            _store_requantized(w, w._oriented(values.to(w.device)), _precision_of(source), covers_all=True)
        else:
            _write(aten.copy_.default, w, source)
    if isinstance(source, Float8Tensor) and source._input_scale is not None and w._input_scale is not None:
        w._input_scale.copy_(source._input_scale)
    return w


@handles(OPERATORS, aten._foreach_copy_.default)
def _copy_each(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    """Leaves each pair to `copy_`, which keeps an fp8 source's bytes and scales."""
    if len(targets) != len(sources):
        raise RuntimeError(f"cannot copy {len(sources)} tensors into {len(targets)}")
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


def copy_to_replica(w: Float8Tensor, source: Float8Tensor) -> Tensor:
    """Copies a weight that another rank has sent, which must not be rounded."""
    if w._layout.window != UNCUT and not torch.equal(w.scale, source.scale):
        raise RuntimeError(
            "a slice of a Float8Tensor shares its scales with the rest of that tensor, so it cannot take another "
            "rank's; make the parameter from its clone()"
        )
    return w.copy_(source)


def has_same_storage(w: Tensor, source: Tensor) -> bool:
    """Tells whether `source` is stored just as `w` is, so that a copy takes its bytes and scales as they are."""
    if not (isinstance(w, Float8Tensor) and isinstance(source, Float8Tensor) and w._layout.window == UNCUT):
        return False
    own, other = ((each._qdata.dtype, each._block, each._layout.transposed) for each in (w, source))
    return own == other


def replace_values(w: Tensor, values: Tensor) -> None:
    """Copies values that are known to be no update. Dense ones are rounded to nearest, unless w holds them."""
    if not isinstance(w, Wrapper) or isinstance(values, Float8Tensor) or values.dtype not in DENSE_DTYPES:
        w.copy_(values)
    elif not torch.equal(values.to(w.device), w.dequantize(values.dtype)):
        staging = _StagingBuffer(w)
        staging.values.copy_(values)
        _store_nearest(staging.weight, staging.finish(), staging.covers_all)


def _copy_bytes(w: Float8Tensor, source: Float8Tensor) -> bool:
    """Copies without rounding, unless one of w's blocks would need two unrelated scales.

    Training may double the scale of a block in one shard and not in the next. The block then takes the larger one,
    which rounds only the values that it makes subnormal.
    """
    if (source._qdata.dtype, source._layout.transposed) != (w._qdata.dtype, w._layout.transposed):
        return False
    block = (math.gcd(w._block[0], source._block[0]), math.gcd(w._block[1], source._block[1]))
    positions = torch.arange(w._scale.numel(), device=w.device).view(w._scale.shape)
    owners = wrap(w._qdata, positions, None, w._layout)._regridded(block).flatten()
    wanted = source._regridded(block).to(w.device).flatten()
    if w._layout.window != UNCUT:
        in_use = positions[_holds_values_outside_window(w)]
        owners, wanted = torch.cat([owners, in_use]), torch.cat([wanted, w._scale.flatten()[in_use]])
    scale = w._scale.flatten().scatter_reduce(0, owners, wanted, "amax", include_self=False)
    taken, scale = scale[owners], scale.view(w._scale.shape)
    if torch.equal(taken, wanted):
        refuse_if_read_only(w)
        w._shown(w._qdata.view(torch.uint8)).copy_(source._shown(source._qdata).view(torch.uint8))
        _store(w, w._qdata, scale)
        return True
    if not torch.stack([taken == wanted * 2**count for count in range(_MOST_DOUBLINGS + 1)]).any(0).all():
        return False
    staging, recipe = _StagingBuffer(w), w._layout.recipe
    staging.values.copy_(source.dequantize(torch.float32))
    _store(w, *ops.quantize(staging.finish(), recipe.dtype, *block_of(recipe), None, None, scale, None))
    return True


def _holds_values_outside_window(w: Float8Tensor) -> Tensor:
    """Tells for each stored block whether it has any value but zero that the weight does not show."""
    rest = w._qdata.view(torch.uint8) & 0x7F
    w._shown(rest).zero_()
    amax = [reference.block_amax(each, block_of(w._layout.recipe)) for each in rest.reshape(-1, *rest.shape[-2:])]
    return torch.stack(amax).view(w._scale.shape) > 0
