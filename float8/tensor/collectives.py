"""Shards travel between ranks as fp8 bytes and scales. Other collectives carry dense values, as writes do."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8 import ops, reference
from float8._compat._torch import local_part, tree_leaves
from float8.recipe import WHOLE, block_of, grid_shape
from float8.tensor.base import UNCUT, Float8Tensor, Layout, wrap
from float8.tensor.copies import blank_like, concatenate
from float8.tensor.reads import dequantized
from float8.tensor.sharding import padded, with_block
from float8.tensor.views import handles_fp8, stored_dim
from float8.tensor.wrapper import DEFAULTS, OPERATORS, handles
from float8.tensor.writes import replace_values

# Ops are registered here by name, since they exist only in some builds of torch, or only once it has imported more.


def _parts(w: Float8Tensor) -> list[Tensor]:
    """Returns the weight's tensors in a form that every backend can send."""
    return [part.contiguous() for part in (w._qdata.view(torch.uint8), *w._inner_tensors()[1:])]


def _from_parts(layout: Layout, codes: Tensor, scale: Tensor, input_scale: Tensor | None = None) -> Float8Tensor:
    return wrap(codes.view(layout.recipe.dtype), scale, input_scale, layout)


def _wait_for(boxed_work: Any) -> None:
    # For a synchronous call NCCL returns a box around a null pointer, and calling through that crashes.
    if boxed_work is not None and (work := torch.distributed.Work.unbox(boxed_work)) is not None:
        work.wait()


def _gathered(part: Tensor, world_size: int, group: Any) -> Tensor:
    """Returns every rank's part, stacked."""
    functional = torch.ops._c10d_functional
    return functional.wait_tensor(functional.all_gather_into_tensor(part[None].contiguous(), world_size, group))


@handles(DEFAULTS, "collective")
def _dense_collective(op: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a collective on dense values. It writes to its first argument, though its schema does not say so."""
    if op.name().startswith("c10d::recv"):  # the write would have to wait for data that may be sent only later
        raise RuntimeError("cannot receive into a Float8Tensor; receive into a dense tensor, and copy_ that")
    staged = dequantized(outputs)
    result = op(staged, *dequantized(args), **kwargs)
    targets = [pair for pair in zip(tree_leaves(outputs), tree_leaves(staged), strict=True) if pair[0] is not pair[1]]
    if targets and op.overloadpacket.__name__ != "send":
        _wait_for(result[-1] if isinstance(result, tuple) else result)
        store = _store_broadcast if op.overloadpacket.__name__ == "broadcast_" else replace_values
        for target, values in targets:
            store(target, values)
    return result


def _store_broadcast(w: Tensor, values: Tensor) -> None:
    """Keeps the values that the sender keeps, if it has fitted its scales to them, or has only doubled or halved ours.

    The second is how an optimizer that is sharded among replicas hands on a step. New scales would round it again.
    """
    if not isinstance(w, Float8Tensor) or w._layout.window != UNCUT:
        return replace_values(w, values)
    old_scale = w._scale.clone()
    replace_values(w, values)
    if not torch.equal(w.dequantize(values.dtype), values):
        related = _with_scales_related_to(old_scale, w, values)
        if torch.equal(related.dequantize(values.dtype), values):
            w.copy_(related)


def _with_scales_related_to(old_scale: Tensor, w: Float8Tensor, values: Tensor) -> Float8Tensor:
    """Returns the values as w would store them, with scales that are the old ones times powers of two."""
    fp8, block = w._qdata.dtype, w._block

    def one_matrix(position: int, matrix: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
        # Rounding to 16 bits may have lifted the largest value just beyond its scale.
        amax = reference.block_amax(matrix, block) * (1 - torch.finfo(torch.bfloat16).eps)
        scale = reference.refitted_scale(old, amax, fp8)
        return reference.encode(matrix, scale, block, fp8), scale

    stored = w._oriented(values).reshape(w._qdata.shape)
    qdata, scale = ops.per_matrix(
        one_matrix, lambda: (torch.empty_like(w._qdata), old_scale.clone()), stored, old_scale
    )
    return wrap(qdata, scale, w._input_scale, w._layout)


@handles(OPERATORS, "c10d::scatter_")
def _scatter(outputs: list[Tensor], inputs: list[list[Tensor]], *args: Any) -> Any:
    (out,) = outputs
    if type(out) is not Float8Tensor:
        return NotImplemented
    template = blank_like(out)
    received = [torch.empty_like(part) for part in _parts(template)]
    sent = [_parts(blank_like(out).copy_(shard)) for shard in (inputs[0] if inputs else ())]  # type: ignore[arg-type]
    for index, part in enumerate(received):
        _, work = torch.ops.c10d.scatter_([part], [[parts[index] for parts in sent]] if inputs else [], *args)
        _wait_for(work)
    out.copy_(_from_parts(template._layout, *received))
    return outputs, work


@handles_fp8("_c10d_functional::all_gather_into_tensor")
def _all_gather(w: Float8Tensor, world_size: int, group: Any) -> Any:
    w = w._without_window()
    stacks = [_gathered(part, world_size, group) for part in _parts(w)]
    return concatenate([_from_parts(w._layout, *parts) for parts in zip(*stacks, strict=True)])


@handles_fp8("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def _already_waited_for(w: Float8Tensor) -> Any:
    return w._with(w.stride())


class _GatherMetadata(NamedTuple):
    dim: int
    shape: torch.Size
    layout: Layout
    own_scales: Sequence[Tensor] = ()  # those that FSDP's all-gather does not carry


def _fsdp_pre_all_gather(
    self: Float8Tensor, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
) -> tuple[Sequence[Tensor], Any]:
    """Returns the shard's bytes and scales, oriented so that joining those of all ranks joins the shards."""
    dim = next((dim for dim, size in enumerate(outer_size) if self.shape[dim] != size), 0)
    length, world_size = math.ceil(outer_size[dim] / mesh.size()), mesh.size()
    shard, axis = padded(self, dim, length), stored_dim(self, dim)
    block = list(shard._block)
    if axis >= -2 and world_size > 1 and block[axis] == WHOLE:
        block[axis] = 1 if block == [WHOLE, WHOLE] and axis == -2 else length  # each rank has a scale of its own
    shard = with_block(shard, (block[0], block[1]))
    codes = shard.qdata.view(torch.uint8).contiguous()
    scales = [part.contiguous() for part in (shard.scale, *shard._inner_tensors()[2:])]
    metadata = _GatherMetadata(dim, outer_size, shard._layout)
    if world_size == 1:  # FSDP then copies only the first tensor
        return [codes], metadata._replace(own_scales=[part.clone() for part in scales])
    if dim == 0 and outer_size[0] % world_size == 0:
        return [codes, *scales], metadata
    # Here FSDP only takes tensors of the shard's shape, so the scales need a small collective of their own.
    stacks = [_gathered(part, world_size, mesh.get_group().group_name) for part in scales]
    return [codes], metadata._replace(own_scales=[torch.cat(stack.unbind(), dim) for stack in stacks])


def _fsdp_post_all_gather(
    self: Float8Tensor, outputs: Sequence[Tensor], metadata: _GatherMetadata, param_dtype: Any, *, out: Any = None
) -> Any:
    """Returns the whole weight, as views of FSDP's own buffers, which it frees and fills again."""
    dim, shape, layout, own_scales = metadata
    codes, scale, *input_scales = [*outputs, *own_scales]
    codes = self._oriented(codes.view(*shape[:dim], -1, *shape[dim + 1 :]).narrow(dim, 0, shape[dim]))
    scales = [self._oriented(scale)[tuple(map(slice, grid_shape(codes.shape, block_of(layout.recipe))))]]
    scales += [each[tuple(map(slice, (*shape[:-2], 1, 1)))] for each in input_scales]
    if out is None:
        return _from_parts(layout._replace(dtype=param_dtype), codes, *scales), ()
    local_part(out)._set_fp8_gradients(layout.fp8_gradients)
    if own_scales:
        for kept, new in zip(local_part(out)._inner_tensors()[1:], scales, strict=True):
            kept.data.copy_(new)  # autograd has saved it, and must not see a change
    return None


Float8Tensor.fsdp_pre_all_gather = _fsdp_pre_all_gather  # type: ignore[attr-defined]
Float8Tensor.fsdp_post_all_gather = _fsdp_post_all_gather  # type: ignore[attr-defined]
