"""DDP's broadcast gives every replica the sender's bytes and scales, which dense values could not restore.

torch's C++ flattens each weight, joins a bucket of them, broadcasts that, and copies a slice of it back into each. It
shows its process group only to the bucket, so the bucket has to remember which of its parts are fp8.

All ranks must do the same here. A broadcast that a program makes itself may be received by a dense tensor, so that one
sends only dense values.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from float8._compat._torch import DisableTorchFunctionSubclass, disabled_torch_function, tree_map_only
from float8.tensor.base import Float8Tensor
from float8.tensor.dense_view import DenseView, dense_view
from float8.tensor.reads import dequantized
from float8.tensor.redispatch import is_composite, run_composite
from float8.tensor.requantizing import rank_count
from float8.tensor.wrapper import OPERATORS, handles
from float8.tensor.writes import copy_to_replica

aten = torch.ops.aten

Weights = dict[tuple[int, int], Float8Tensor]  # by where each starts and ends in a bucket


class Bucket(Tensor):
    """Dense values in memory of their own. For all but a broadcast and its slices, it is a plain tensor."""

    __torch_function__: Any = disabled_torch_function
    _dense: Tensor
    _weights: Weights
    _received: Weights

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_composite(op):
            with DisableTorchFunctionSubclass():
                return run_composite(op, *args, **kwargs)
        if op.name() == "c10d::broadcast_":
            (bucket,), group, root = args[:3]
            bucket._received = _receive(bucket._weights, group, root) if bucket._weights else {}
        elif op is aten.slice.Tensor:
            if (w := args[0]._received.get(args[2:])) is not None:
                return dense_view(aten.view.default, w, [-1])
        else:
            tree_map_only(Bucket, Bucket._forget_weights, (args, kwargs))  # the op may change its values
        args, kwargs = tree_map_only(Bucket, lambda bucket: bucket._dense, (args, kwargs))
        return op(*args, **kwargs)

    def _forget_weights(self) -> None:
        self._weights, self._received = {}, {}


def _is_flattened_for_bucket(tensor: Tensor) -> bool:
    return isinstance(tensor, DenseView) and tensor._is_for_bucket and tensor.ndim == 1 and rank_count() > 0


def bucket_of(tensors: Sequence[Any]) -> Bucket | None:
    """Returns the tensors joined, if torch has flattened fp8 weights among them."""
    weights, start = {}, 0
    for tensor in tensors:
        if _is_flattened_for_bucket(tensor):
            weights[start, start + tensor.numel()] = tensor._source
        start += tensor.numel()
    if not weights:
        return None
    dense = torch.cat(dequantized(tensors))
    bucket = dense.as_subclass(Bucket)
    bucket._dense, bucket._weights, bucket._received = dense, weights, {}
    return bucket


@handles(OPERATORS, "c10d::broadcast_")
def _broadcast_lone_weight(tensors: list[Any], group: Any, root: int, *options: Any) -> Any:
    """Handles a bucket of one weight, for which torch joins nothing."""
    if not _is_flattened_for_bucket(flat := tensors[0]):
        return NotImplemented
    (received,) = _receive({(0, flat.numel()): flat._source}, group, root).values()
    copy_to_replica(flat._source, received)
    _, work = torch.ops.c10d.broadcast_([flat.new_zeros(1)], group, root, *options)  # torch wants one to wait for
    return tensors, work


def _receive(weights: Weights, boxed_group: Any, root: int) -> Weights:
    """Returns copies of the root's weights."""
    group = dist.ProcessGroup.unbox(boxed_group)
    weights = {span: w._without_window() for span, w in weights.items()}
    _require_same_storage(weights, group)

    def from_root(part: Tensor) -> Tensor:
        part = part.clone(memory_format=torch.contiguous_format)
        dist.broadcast(part, group=group, group_src=root)
        return part

    return {span: w._map(from_root) for span, w in weights.items()}


def _require_same_storage(weights: Weights, group: Any) -> None:
    """Raises on every rank unless the bytes of one mean the same on the others."""
    storage = [
        (span, w._qdata.dtype, w._block, w._layout.transposed, [part.shape for part in w._inner_tensors()])
        for span, w in weights.items()
    ]
    device = next(iter(weights.values())).device
    digest = torch.tensor(list(hashlib.sha256(repr(storage).encode()).digest()), dtype=torch.uint8, device=device)
    digests = [torch.empty_like(digest) for _ in range(group.size())]
    dist.all_gather(digests, digest, group=group)
    if not all(torch.equal(other, digest) for other in digests):
        raise RuntimeError(
            "the ranks store their fp8 weights differently, so they cannot be replicas. Quantize the same layers with "
            "the same recipe on every rank, or load the checkpoint on every rank"
        )
