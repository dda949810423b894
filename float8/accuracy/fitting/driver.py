"""Fits a model's weights block by block, each to the inputs that the quantized blocks before it give."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from float8 import ops
from float8.accuracy.calibration import InputRanges
from float8.accuracy.fitting import gptq
from float8.accuracy.fitting.hessians import Hessians, Matrix
from float8.accuracy.fitting.replay import Replay, Span, can_skip, trace_blocks
from float8.accuracy.observer import observing
from float8.accuracy.running import evaluating
from float8.model.selection import Weight, as_matrices, is_transposed
from float8.offload.weight_store import WeightStore
from float8.recipe import block_of
from float8.tensor import Float8Tensor

# Fewer rows of input say too little of which columns matter.
FEWEST_SAMPLES = 64
# A block whose Hessians need more is fitted in several passes.
MOST_HESSIAN_BYTES = 2 * 2**30
# Each pass walks by all earlier blocks. To bound what that costs, a deeper model's blocks share passes: those that
# can be skipped only if they are so small that the walk would show.
MOST_PASSES, MOST_PASSES_WITHOUT_SKIPPING = 40, 4
SMALL_HESSIAN_BYTES = 16 * 2**20


class Fitted(NamedTuple):
    weight: Weight
    stored: Float8Tensor
    fallback: str | None  # why it, or a part of it, is rounded to nearest


class _Stage(NamedTuple):
    """The weights that one pass gathers inputs for."""

    span: Span | None  # their blocks, or None if they belong to no one block
    weights: list[Weight]


def fit_weights(
    model: nn.Module, weights: Sequence[Weight], batches: Sequence[Any], input_scales: Mapping[str, Tensor]
) -> Iterator[Fitted]:
    """Yields each fitted weight, which the caller puts into the model before it asks for the next."""
    with evaluating(model):
        samples = trace_blocks(model, batches[0])
        blocks = list(samples)
        stages = _stages(weights, blocks, MOST_PASSES, SMALL_HESSIAN_BYTES)
        may_skip = can_skip(model, batches[0], samples, dict.fromkeys(span for span, _ in stages if span))
    if not may_skip:
        stages = _stages(weights, blocks, MOST_PASSES_WITHOUT_SKIPPING, MOST_HESSIAN_BYTES)
    store = WeightStore(model)
    replays = [Replay(model, batch, blocks, may_skip) for batch in batches]
    for stage in stages:
        hessians, ranges = _gather(model, replays, stage, store)
        static = {each.name: each.recipe for each in stage.weights if each.recipe.activations == "static"}
        ranges.check(needed=[name for name in static if name not in input_scales])
        scales = {
            name: input_scales[name] if name in input_scales else ranges.input_scale(name, recipe)
            for name, recipe in static.items()
        }
        fits = _fit_matrices(stage.weights, hessians, store)
        for weight in stage.weights:
            yield _assemble(weight, fits.pop(weight.name, {}), scales.get(weight.name), store)


def _stages(weights: Sequence[Weight], blocks: Sequence[nn.Module], passes: int, shared_bytes: int) -> list[_Stage]:
    """Groups weights into stages, starting with those of no block. Blocks share one, up to `shared_bytes`."""
    homes = collections.defaultdict(set)
    for position, block in enumerate(blocks):
        for module in block.modules():
            homes[module].add(position)
    members: dict[int | None, list[Weight]] = {home: [] for home in (None, *range(len(blocks)))}
    for weight in weights:
        places = {place for owner in weight.owners for place in homes.get(owner.module, [None])}
        members[places.pop() if len(places) == 1 else None].append(weight)

    groups = [_Stage(None, members.pop(None))]
    sizes = {
        position: sum(map(_hessian_bytes, own)) for position, own in members.items() if position is not None and own
    }
    group_bytes, previous_pass = 0, None
    for index, (position, size) in enumerate(sizes.items()):
        own_pass, (span, shared) = index * passes // len(sizes), groups[-1]
        if span and own_pass == previous_pass and group_bytes + size <= shared_bytes:
            shared += members[position]
            groups[-1], group_bytes = _Stage(Span(span.first, position), shared), group_bytes + size
        else:
            groups.append(_Stage(Span(position, position), members[position]))
            group_bytes, previous_pass = size, own_pass
    return [_Stage(span, part) for span, own in groups for part in _parts_that_fit(own)]


def _parts_that_fit(weights: Sequence[Weight]) -> list[list[Weight]]:
    parts: list[list[Weight]] = []
    room = 0
    for weight in weights:
        if not parts or _hessian_bytes(weight) > room:
            parts.append([])
            room = MOST_HESSIAN_BYTES
        parts[-1].append(weight)
        room -= _hessian_bytes(weight)
    return parts


def _hessian_bytes(weight: Weight) -> int:
    experts, _, inputs = _stack_of(weight, weight.owners[0].parameter.detach()).shape
    return 4 * experts * inputs**2


def _stack_of(weight: Weight, values: Tensor) -> Tensor:
    """Returns a weight as [experts, out, in], with one expert for a plain matrix."""
    matrices = as_matrices(weight.owners[0], values)
    return matrices if matrices.ndim == 3 else matrices[None]


def _gather(
    model: nn.Module, replays: Sequence[Replay], stage: _Stage, store: WeightStore
) -> tuple[Hessians, InputRanges]:
    hessians, ranges = Hessians(), InputRanges()

    def record(replay: Replay, name: str, expert: int | None, rows: Tensor) -> None:
        replay.require_true_values()
        hessians.record(name, expert, rows)
        ranges.record(name, expert, rows)

    with evaluating(model):
        for replay in replays:
            with observing(stage.weights, store, functools.partial(record, replay)):
                replay.run(stage.span)
    return hessians, ranges


def _fit_matrices(
    stage: Sequence[Weight], hessians: Hessians, store: WeightStore
) -> dict[str, dict[int, tuple[Tensor, Tensor]]]:
    """Returns the data and scales of each matrix that enough inputs reached, by its weight's name and its expert."""
    weights = {weight.name: weight for weight in stage}
    stacks = {weight.name: _stack_of(weight, store.read(weight.owners[0])) for weight in stage}
    fits: dict[str, dict[int, tuple[Tensor, Tensor]]] = collections.defaultdict(dict)
    for matrices, hessian, samples in hessians.drain():
        largest = hessian.diagonal().max()
        if not largest.isfinite():
            raise ValueError(f"the inputs of {matrices[0].name} are too large to fit to: their squares overflow")
        if samples < FEWEST_SAMPLES or largest == 0:
            continue
        by_recipe: dict[Any, list[Matrix]] = collections.defaultdict(list)
        for matrix in matrices:
            by_recipe[weights[matrix.name].recipe].append(matrix)
        with torch.autocast(hessian.device.type, enabled=False):
            factors = gptq.factorize(hessian, samples)
            del hessian
            for recipe, alike in by_recipe.items():
                values = [stacks[name][expert].to(factors.lower.device) for name, expert in alike]
                for (name, expert), fit in zip(alike, gptq.fit_matrices(values, factors, recipe), strict=True):
                    fits[name][expert] = fit
    return fits


def _assemble(
    weight: Weight, fits: Mapping[int, tuple[Tensor, Tensor]], input_scale: Tensor | None, store: WeightStore
) -> Fitted:
    owner, recipe = weight.owners[0], weight.recipe
    stack = _stack_of(weight, store.loaded(owner))
    with torch.inference_mode(owner.parameter.is_inference()), torch.no_grad():
        parts = [
            fits.get(expert) or ops.quantize(matrix, recipe.dtype, *block_of(recipe), None, None, None, None)
            for expert, matrix in enumerate(stack)
        ]
        qdata = torch.stack([data.view(torch.uint8).to(stack.device) for data, _ in parts]).view(recipe.dtype)
        scale = torch.stack([grid.to(stack.device) for _, grid in parts])
        input_scale = None if input_scale is None else input_scale.to(stack.device)
        if owner.parameter.ndim == 2:
            qdata, scale = qdata[0], scale[0]
        stored = Float8Tensor(qdata, scale, recipe, stack.dtype, input_scale)._with(transposed=is_transposed(owner))
    unfitted = len(stack) - len(fits)
    which = f"{unfitted} of {len(stack)} experts" if len(stack) > 1 else "it"
    return Fitted(weight, stored, f"too little data reached {which}" if unfitted else None)
