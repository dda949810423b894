"""Running a model as far as one of its blocks, without computing the blocks before it again.

The model's own `forward` runs every time, so masks, positions and caches are made as it makes them. Only a block that
has already run for a batch is skipped: it answers with the latest output of its stack.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from float8._torch import tree_leaves, tree_map_only
from float8.model.running import call


class Block(NamedTuple):
    """An item of one of the model's outermost lists of modules."""

    module: nn.Module
    stack: nn.Module


class _Reached(BaseException):
    """Ends a run. A model's own `except Exception` lets it through."""


class Replay:
    """One batch's way through the model. It holds one output for each stack of blocks."""

    def __init__(self, model: nn.Module, batch: Any, skippable: Sequence[Block]) -> None:
        self._model, self._batch, self._skippable = model, batch, skippable
        self._finished: set[Block] = set()
        self._latest: dict[nn.Module, Any] = {}

    def run(self, last: Block | None) -> Any:
        """Returns the output of `last`, whose weights may still change, or with None runs the whole model.

        The weights of the blocks before `last` must be final.
        """
        earlier = self._skippable[: self._skippable.index(last)] if last in self._skippable else []
        pending, answers = set(earlier), {}

        def forward(block: Block, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if block == last:
                raise _Reached(original(*args, **kwargs))
            if block not in pending:  # a second call in one run has other inputs
                return original(*args, **kwargs)
            pending.remove(block)
            if block not in self._finished:
                output = original(*args, **kwargs)
                self._latest[block.stack] = _copied(output)
                self._finished.add(block)
                return output
            if block.stack not in answers:
                answers[block.stack] = _copied(self._latest[block.stack])
            return answers[block.stack]

        try:
            with _intercepting([*earlier, last] if last else [], forward):
                call(self._model, self._batch)
        except _Reached as reached:
            return reached.args[0]
        return None


def trace_blocks(model: nn.Module, batch: Any) -> tuple[list[Block], bool]:
    """The blocks that run exactly once, in their order; and whether skipping them gives the later ones their inputs.

    It does not in a U-Net, say, whose blocks take outputs from long before.
    """
    samples = collections.defaultdict(list)

    def forward(block: Block, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        samples[block].append(_sample(output))
        return output

    with _intercepting(list({block.module: block for block in _blocks_in(model)}.values()), forward):
        call(model, batch)
    blocks = [block for block, outputs in samples.items() if len(outputs) == 1]
    replay = Replay(model, batch, blocks)
    try:
        for block in blocks:
            torch.testing.assert_close(_sample(replay.run(block)), samples[block][0], equal_nan=True)
    except Exception:  # noqa: BLE001  # the model has just run, so whatever it raises comes from the skipping
        return blocks, False
    return blocks, True


def _blocks_in(module: nn.Module) -> Iterator[Block]:
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1
    for child in module.children():
        if is_stack and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield Block(child, module)
        else:
            yield from _blocks_in(child)


@contextlib.contextmanager
def _intercepting(blocks: Sequence[Block], forward: Callable[..., Any]) -> Iterator[None]:
    """A hook could not skip a module. accelerate, for one, has given modules a `forward` of their own."""
    own = [vars(block.module).get("forward") for block in blocks]
    try:
        for block in blocks:
            vars(block.module)["forward"] = functools.partial(forward, block, block.module.forward)
        yield
    finally:
        for block, previous in zip(blocks, own, strict=True):
            vars(block.module).pop("forward", None)
            if previous is not None:
                vars(block.module)["forward"] = previous


def _copied(output: Any) -> Any:
    """What comes after a block may write to its output."""
    return tree_map_only(Tensor, Tensor.clone, output)


def _sample(output: Any) -> list[Tensor]:
    """A few thousand values from all over each tensor."""
    tensors = [leaf.flatten() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    return [tensor[:: len(tensor) // 4096 | 1].clone() for tensor in tensors]
