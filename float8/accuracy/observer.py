"""The inputs that weights meet while a model runs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from float8._compat import _accelerate
from float8._compat._torch import TorchDispatchMode, tree_leaves
from float8.model.selection import Owner, Weight
from float8.offload.weight_store import WeightStore

aten = torch.ops.aten

# The position of each product's first operand.
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.baddbmm: 1, aten.addmv: 1}
_GATHERS = {aten.index, aten.index_select}
_COPIES = {aten._to_copy, aten.clone, *_GATHERS}

# Takes a weight's name, an expert's index (0 in a plain matrix) and the rows [M, K] that it multiplies.
# The index is None if the product does not sum over exactly the weight's inputs.
Listener = Callable[[str, int | None, Tensor], None]


@contextlib.contextmanager
def observing(weights: Iterable[Weight], store: WeightStore, listener: Listener) -> Iterator[None]:
    """Watches products rather than modules: attention and experts use weights without calling a module of theirs."""
    torch.clear_autocast_cache()  # the observer has to see a weight's copy being made
    observer = _Observer(listener)

    @contextlib.contextmanager
    def watching(weight: Weight, owner: Owner) -> Iterator[None]:
        observer.watch(weight, owner.parameter)
        yield

    with contextlib.ExitStack() as stack:
        for weight in weights:
            for owner in weight.owners:
                if (loader := store.accelerate_loader_of(owner)) is None:
                    observer.watch(weight, owner.parameter)
                else:  # it is another tensor in each forward
                    stack.enter_context(_accelerate.while_loaded(loader, functools.partial(watching, weight, owner)))
        # Any function mode keeps torch's attention layers off their fused path, which hides its products.
        with BaseTorchFunctionMode(), observer:
            yield


class _Origin(NamedTuple):
    """Says how a weight, or a copy of one, lies in memory. From that, a view's strides tell which part it shows."""

    name: str
    inputs: int
    input_stride: int | None  # None if a copy has lost track of it
    offset: int
    expert_stride: int
    experts: list[int]

    @classmethod
    def of(cls, tensor: Tensor, name: str, input_dim: int, experts: list[int]) -> "_Origin":
        expert_stride = tensor.stride(0) if tensor.ndim == 3 else 0
        offset = int(tensor.storage_offset())
        return cls(name, tensor.shape[input_dim], tensor.stride(input_dim), offset, expert_stride, experts)

    def has_inputs_along(self, view: Tensor, dim: int) -> bool:
        return view.ndim in (2, 3) and (view.shape[dim], view.stride(dim)) == (self.inputs, self.input_stride)

    def experts_in(self, view: Tensor) -> list[int]:
        """Returns the index of the expert behind each of the view's matrices."""
        first = int(view.storage_offset()) - self.offset
        starts = [first + index * view.stride(0) for index in range(len(view))] if view.ndim == 3 else [first]
        return [self.experts[start // (self.expert_stride or 1) % len(self.experts)] for start in starts]

    def of_copy(self, op: Any, args: tuple, copy: Tensor) -> "_Origin":
        view, lost = args[0], self._replace(input_stride=None)
        input_dim = next((dim for dim in (-1, -2) if self.has_inputs_along(view, dim)), None)
        if input_dim is None or copy.ndim != view.ndim or copy.shape[-2:] != view.shape[-2:] or not copy.numel():
            return lost
        experts = self.experts_in(view)
        if op.overloadpacket in _GATHERS and view.ndim == 3:
            is_along_experts = args[1] == 0 if op.overloadpacket is aten.index_select else len(args[1]) == 1
            if not is_along_experts:
                return lost
            experts = op(torch.tensor(experts, device=view.device), *args[1:]).tolist()
        return _Origin.of(copy, self.name, input_dim, experts)


class _Observer(TorchDispatchMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._origins: Any = WeakIdKeyDictionary()  # of the weights, and of their views and copies

    def watch(self, weight: Weight, tensor: Tensor) -> None:
        experts = list(range(len(tensor) if tensor.ndim == 3 else 1))
        self._origins[tensor] = _Origin.of(tensor, weight.name, -2 if weight.transposed else -1, experts)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with self:  # composite ops arrive whole in inference mode
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result, packet = op(*args, **kwargs), op.overloadpacket
        if (first := _PRODUCTS.get(packet)) is not None:
            left, right = args[first : first + 2]
            if right in self._origins:
                offsets = (args[2] if len(args) > 2 else None) if packet is aten._grouped_mm else None
                self._report(right, -2, left, offsets)
            if left in self._origins:
                self._report(left, -1, right.mT if right.ndim > 1 else right[None], None)
        elif args and isinstance(args[0], Tensor) and (origin := self._origins.get(args[0])) is not None:
            if op.is_view or packet is aten._unsafe_view:
                self._origins.update((view, origin) for view in tree_leaves(result))
            elif packet in _COPIES:
                self._origins[result] = origin.of_copy(op, args, result)
        return result

    def _report(self, weight: Tensor, summed_dim: int, x: Tensor, offsets: Tensor | None) -> None:
        origin: _Origin = self._origins[weight]
        parts = list(x) if x.ndim == 3 else [x]
        if offsets is not None and x.ndim == 2 and weight.ndim == 3:
            parts = list(x.tensor_split(offsets.tolist()))[:-1]  # later rows belong to no expert, and may hold anything
        experts = origin.experts_in(weight) if origin.has_inputs_along(weight, summed_dim) else []
        by_expert: dict[int | None, list[Tensor]] = {}
        for index, rows in enumerate(parts):
            if rows.numel():
                by_expert.setdefault(experts[index] if len(experts) == len(parts) else None, []).append(rows)
        for expert, own in by_expert.items():
            self._listener(origin.name, expert, own[0] if len(own) == 1 else torch.cat(own))
