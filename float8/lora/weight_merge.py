"""The merge of one parameter. That of plain LoRAs never waits for the device, so it can run on each load."""

import ctypes
import hashlib
from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor

from float8 import ops, reference
from float8._compat._torch import tree_leaves, tree_map_only
from float8.kernels import casts
from float8.kernels.casts.cuda import merge_lora as cuda_merge_lora
from float8.lora.plan import Target, matrix_shape
from float8.lora.updates import LowRank, Update, add_updates
from float8.model.conversion import seed_for
from float8.model.selection import is_transposed
from float8.names.adapters import plain_name
from float8.recipe import FORMATS
from float8.reference import Adapter
from float8.tensor.base import UNCUT, Float8Tensor, wrap
from float8.tensor.requantizing import as_words
from float8.tensor.strides import strides_of_copy
from float8.tensor.writes import write_count


class WeightMerge:
    """Merges updates into the base that it is called with. It keeps copies of them on `device`."""

    def __init__(self, target: Target, seed: int, device: torch.device) -> None:
        owner, updates = target.owners[0], [update for update in target.updates if update.strength != 0]
        if len(updates) > 1:
            updates.sort(key=_fingerprint)  # float32 sums depend on their order
        self._shape, self._is_transposed = matrix_shape(owner), is_transposed(owner)
        self._name, self._parameter_shape = owner.name, owner.parameter.shape
        self._seed = seed_for(plain_name(owner.name), seed)
        self._revision: Hashable = None
        self.is_low_rank = all(update.is_low_rank for update in updates)
        self.updates = [_padded(each, self._shape[-2]) for each in updates] if self.is_low_rank else updates
        self._move_to(device)

    def rest_on_host(self) -> None:
        """Frees the device's memory. The next call may be for another base."""
        if self._device.type != "cpu":
            self._move_to(torch.device("cpu"))
        self._forget_base()

    def _move_to(self, device: torch.device) -> None:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, memory_format=torch.contiguous_format, copy=True)

        self.updates = tree_map_only(Tensor, moved, self.updates)
        self._device = torch.empty(0, device=device).device  # with its index
        self._forget_base()

    def _forget_base(self) -> None:
        self._key: Tensor | None = None
        self._prepared: dict[tuple, cuda_merge_lora.PreparedMerge] = {}  # by the kind of base
        self._grown_scale: Tensor | None = None  # of the last revision
        self._write_count = write_count()

    def __call__(self, base: Tensor) -> Tensor:
        if self._write_count != write_count():
            self._forget_base()
        if not self.updates:
            return base
        if isinstance(base, Float8Tensor) and (prepared := self._prepared.get(_kind(base))):
            return wrap(*prepared(base._qdata, base._scale), base._input_scale, base._layout)
        with torch.no_grad():
            return self._merge_unprepared(base)

    def data_and_scale(self, base: Float8Tensor, revision: Hashable) -> tuple[Tensor, Tensor]:
        """Merges into a base with no window. Bases of one `revision` are equal, so scales are grown only once."""
        if self._write_count != write_count() or revision not in (None, self._revision):
            self._revision = revision
            self._forget_base()
        if revision is not None and self._grown_scale is not None and (prepared := self._prepared.get(_kind(base))):
            return prepared(base._qdata, base._scale, self._grown_scale)
        merged = cast(Float8Tensor, self(base))
        if revision is not None and self._prepared:
            self._keep_if_small(merged._scale)
        return merged._qdata, merged._scale

    def _keep_if_small(self, grown_scale: Tensor) -> None:
        """Keeps the grown scales on the GPU, if they take no more room than the factors."""
        factors = (factor for update in self.updates for factor in cast(LowRank, update.change))
        if grown_scale.nbytes <= sum(factor.nbytes for factor in factors):
            with torch.inference_mode(False):  # a later forward may save it for a gradient
                self._grown_scale = grown_scale.clone()

    def _merge_unprepared(self, base: Tensor) -> Tensor:
        if base.shape != self._parameter_shape:  # the kernel would read past its factors
            raise RuntimeError(f"{self._name} has changed its shape: call set_loras again")
        if base.device != self._device:
            self._move_to(base.device)
        if isinstance(base, Float8Tensor):
            return self._fp8(base)
        values = self._sum(base.to(torch.float64 if base.dtype == torch.float64 else torch.float32, copy=True))
        if base.dtype in FORMATS:  # diffusers' layerwise casting
            return casts.stochastic_round(values, base.dtype, self._key_for(base))
        return torch.empty_like(base).copy_(values)

    def _key_for(self, base: Tensor) -> Tensor:
        """Returns a seed that depends on the base, so that a merge on top of another gets random bits of its own."""
        if self._key is None:
            data = base._shown(base._qdata) if isinstance(base, Float8Tensor) else base
            self._key = ops.seed_tensor(self._seed, base.device) + as_words(data).sum()
        return self._key

    def _sum(self, values: Tensor) -> Tensor:
        """Adds the updates to values that have the parameter's shape."""
        if self._is_transposed:
            return add_updates(values.mT, self.updates).mT
        return add_updates(values.reshape(self._shape), self.updates).view(values.shape)

    def _fp8(self, base: Float8Tensor) -> Float8Tensor:
        w, key = base._without_window(), self._key_for(base)
        qdata, scale, block = w._qdata, w._scale, w._block
        is_stack = qdata.ndim > 2
        if not self.is_low_rank:
            values = w._oriented(self._sum(w.dequantize(torch.float32))).reshape(qdata.shape)

        def one_matrix(index: int, qdata: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
            if self.is_low_rank:
                is_turned = w._layout.transposed != self._is_transposed
                adapters = [_adapter(update, index if is_stack else None, is_turned) for update in self.updates]
                arguments = qdata, scale, block, adapters, key, index * qdata.numel()
                if _is_plain_matrix(base) and (prepared := casts.prepare_merge(*arguments)):
                    self._prepared[_kind(base)] = prepared
                return casts.merge_lora(*arguments)
            matrix = values[index] if is_stack else values
            rounding = casts.stochastic_rounding(key, index * qdata.numel())
            grown = reference.grown_scale(scale, reference.block_amax(matrix, block), qdata.dtype)
            return reference.encode(matrix, grown, block, qdata.dtype, rounding), grown

        if is_stack:
            new_qdata, new_scale = qdata.new_empty(qdata.shape), scale.new_empty(scale.shape)
            for index in range(len(qdata)):
                new_qdata[index], new_scale[index] = one_matrix(index, qdata[index], scale[index])
        else:
            new_qdata, new_scale = one_matrix(0, qdata, scale)
        strides = strides_of_copy(base) if w._layout.columns or w._layout.transposed else None
        return wrap(new_qdata, new_scale, w._input_scale, w._layout, strides=strides)


def _kind(base: Float8Tensor) -> tuple:
    return base._layout, base._qdata.shape, base._qdata.device


def _is_plain_matrix(base: Float8Tensor) -> bool:
    layout = base._layout
    return base._qdata.ndim == 2 and layout.window == UNCUT and not (layout.transposed or layout.columns)


def _padded(update: Update, rows: int) -> Update:
    """Pads a low-rank update of some of a weight's rows to one of all its rows."""
    up, down = cast(LowRank, update.change)
    if up.shape[-2] == rows:
        return update
    up = torch.nn.functional.pad(up, (0, 0, update.first_row, rows - update.first_row - up.shape[-2]))
    return update._replace(change=LowRank(up, down), first_row=0)


def _adapter(update: Update, expert: int | None, is_turned: bool) -> Adapter:
    up, down = (factor if expert is None else factor[expert] for factor in cast(LowRank, update.change))
    return (down.T, up.T, update.scale * update.strength) if is_turned else (up, down, update.scale * update.strength)


def _fingerprint(update: Update) -> tuple:
    tensors = [each.to("cpu", torch.float32).contiguous() for each in tree_leaves(update) if isinstance(each, Tensor)]
    digests = [hashlib.sha256(ctypes.string_at(each.data_ptr(), each.nbytes)).digest() for each in tensors]
    return update.first_row, update.scale * update.strength, update.strength, digests
