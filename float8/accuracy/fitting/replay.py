"""Running a model as far as one of its blocks, without computing the blocks before it again.

The model's own `forward` runs every time, so masks, positions and caches are made as it makes them. A block that is
done answers with zeros. Where the last run left off, all memory that depends on such answers gets back the values that
it had then. So whatever the forward does between its blocks comes out right, be it a residual sum or a U-Net's skips.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from float8._compat._torch import TorchDispatchMode, disable_current_modes, tree_leaves, tree_map_only
from float8.accuracy.running import call


class Span(NamedTuple):
    """The positions of the first and the last of some consecutive blocks."""

    first: int
    last: int


class _Reached(BaseException):
    """Ends a run. A model's own `except Exception` lets it through."""


class _Diverged(BaseException):
    """Ends a run that has to be made again without skipping."""


class _Blank:
    """Stands for a tensor of a block's output, and holds none of its values."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._strides = tensor.shape, tensor.stride()
        self._dtype, self._device = tensor.dtype, tensor.device

    def zeros(self) -> Tensor:
        return torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=self._device).zero_()


class _Checkpoint(NamedTuple):
    position: int  # of the block that was about to run
    numbered: int  # how many storages had depended on blocks until then
    values: dict[int, UntypedStorage]  # of those that were still in use, by their number


class _Dependents(TorchDispatchMode):
    """Numbers the storages whose values depend on a block's output, in the order in which the forward fills them."""

    def __init__(self) -> None:
        super().__init__()
        self.is_inside_block = False
        self._numbers: Any = WeakIdKeyDictionary()
        self._count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not self.is_inside_block and any(storage in self._numbers for storage in _storages((args, kwargs))):
            self.add(result)
        return result

    def add(self, tensors: Any) -> None:
        for storage in _storages(tensors):
            if storage not in self._numbers:
                self._numbers[storage] = self._count
                self._count += 1

    def save(self, position: int) -> _Checkpoint:
        return _Checkpoint(position, self._count, {number: each.clone() for each, number in self._numbers.items()})

    def restore(self, checkpoint: _Checkpoint) -> None:
        saved = checkpoint.values
        pairs = [(storage, saved[number]) for storage, number in self._numbers.items() if number in saved]
        if self._count != checkpoint.numbered or any(storage.nbytes() != value.nbytes() for storage, value in pairs):
            raise _Diverged  # the forward took another way, because of the zeros
        for storage, value in pairs:
            storage.copy_(value)


class Replay:
    """Runs one batch through the model, and holds the tensors that the forward holds between two blocks."""

    def __init__(self, model: nn.Module, batch: Any, blocks: Sequence[nn.Module], may_skip: bool) -> None:
        self._model, self._batch, self._blocks, self.may_skip = model, batch, blocks, may_skip
        self._checkpoint: _Checkpoint | None = None
        self._blanks: dict[int, Any] = {}  # of each finished block's output, by the block's position
        self._is_skipping = False

    def run(self, span: Span | None) -> Any:
        """Returns the output of the span's last block, or with None runs the whole model.

        The weights of the blocks before the span must be final, and no span may start before an earlier one did.
        """
        try:
            return call(self._model, self._batch) if span is None else self._run_blocks(span)
        except _Reached as reached:
            return reached.args[0]
        except _Diverged:
            self.may_skip, self._checkpoint = False, None
        return self.run(span)

    def require_true_values(self) -> None:
        """Starts the run anew, without skipping, if the forward is still computing with zeros."""
        if self._is_skipping:
            raise _Diverged

    def _run_blocks(self, span: Span) -> None:
        dependents, pending = _Dependents(), set(range(span.last + 1))
        self._is_skipping = self._checkpoint is not None

        def forward(position: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if dependents.is_inside_block or position not in pending:  # a second call in one run has other inputs
                return original(*args, **kwargs)
            pending.remove(position)
            if self.may_skip:
                self._restore_or_save(position, span, dependents)
            dependents.is_inside_block = True
            output = self._zeros_for(position) if self._is_skipping else original(*args, **kwargs)
            if position == span.last:
                self.require_true_values()
                raise _Reached(output)
            if self.may_skip and not self._is_skipping:
                output = _map_tensors(Tensor.clone, output)  # each gets a storage of its own, as its zeros will
                self._blanks[position] = _map_tensors(_Blank, output)
            dependents.is_inside_block = False
            dependents.add(output)
            return output

        try:
            with (
                _intercepting(self._blocks[: span.last + 1], forward),
                dependents if self.may_skip else contextlib.nullcontext(),
            ):
                call(self._model, self._batch)
        except Exception:
            self.require_true_values()  # the zeros may be what the forward objects to
            raise
        self.require_true_values()

    def _restore_or_save(self, position: int, span: Span, dependents: _Dependents) -> None:
        if self._checkpoint is not None and position == self._checkpoint.position:
            with disable_current_modes():
                dependents.restore(self._checkpoint)
            self._is_skipping = False
        elif position == span.first:
            self.require_true_values()
            self._checkpoint = None  # frees it before the next is made
            with disable_current_modes():
                self._checkpoint = dependents.save(position)

    def _zeros_for(self, position: int) -> Any:
        return tree_map_only(_Blank, _Blank.zeros, self._blanks[position])


def trace_blocks(model: nn.Module, batch: Any) -> dict[nn.Module, list[Tensor]]:
    """Returns the items of the model's outermost lists that run exactly once, with a sample of each one's output."""
    blocks, samples = list(dict.fromkeys(_blocks_in(model))), collections.defaultdict(list)

    def forward(position: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        samples[blocks[position]].append(_sample(output))
        return output

    with _intercepting(blocks, forward):
        call(model, batch)
    return {block: outputs[0] for block, outputs in samples.items() if len(outputs) == 1}


def can_skip(model: nn.Module, batch: Any, samples: Mapping[nn.Module, list[Tensor]], spans: Iterable[Span]) -> bool:
    """Tells whether skipping gives these spans their true inputs. It does not if blocks share results in a cache."""
    if not all(samples.values()):  # such a block passes its results on in some other way
        return False
    blocks = list(samples)
    replay = Replay(model, batch, blocks, may_skip=True)
    try:
        for span in spans:
            torch.testing.assert_close(_sample(replay.run(span)), samples[blocks[span.last]], equal_nan=True)
    except Exception:  # noqa: BLE001  # the model has just run, so whatever it raises comes from the skipping
        return False
    return replay.may_skip


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1
    for child in module.children():
        if is_stack and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks_in(child)


@contextlib.contextmanager
def _intercepting(blocks: Sequence[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Intercepts the modules' forwards, which a hook could not skip. They may already have a `forward` of their own."""
    own = [vars(block).get("forward") for block in blocks]
    try:
        for position, block in enumerate(blocks):
            vars(block)["forward"] = functools.partial(forward, position, block.forward)
        yield
    finally:
        for block, previous in zip(blocks, own, strict=True):
            vars(block).pop("forward", None)
            if previous is not None:
                vars(block)["forward"] = previous


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


def _map_tensors(function: Callable[[Tensor], Any], output: Any) -> Any:
    return tree_map_only(_is_plain, function, output)


def _storages(values: Any) -> list[UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if _is_plain(leaf)]


def _sample(output: Any) -> list[Tensor]:
    """Takes a few thousand values from all over each tensor, also from those in an object's attributes."""
    leaves = tree_leaves([(leaf, getattr(leaf, "__dict__", None)) for leaf in tree_leaves(output)])
    tensors = [leaf.flatten() for leaf in leaves if isinstance(leaf, Tensor)]
    return [tensor[:: len(tensor) // 4096 | 1].clone() for tensor in tensors]
