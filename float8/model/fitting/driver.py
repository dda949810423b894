"""Fits a model's weights block by block, each to the inputs that the quantized blocks before it give."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from float8 import ops
from float8.model.calibration import InputRanges
from float8.model.fitting import gptq
from float8.model.fitting.hessians import Hessians, Matrix
from float8.model.fitting.replay import Block, Replay, trace_blocks
from float8.model.observer import observing
from float8.model.running import evaluating
from float8.model.selection import Weight, as_matrices, is_transposed
from float8.recipe import block_of
from float8.tensor import Float8Tensor

# Fewer rows of input say too little of which columns matter.
FEWEST_SAMPLES = 64
# A block whose Hessians need more is fitted in several passes.
MOST_HESSIAN_BYTES = 2 * 2**30


class Fitted(NamedTuple):
    weight: Weight
    stored: Float8Tensor
    fallback: str | None  # why it, or a part of it, is rounded to nearest


def fit_weights(
    model: nn.Module, weights: Sequence[Weight], batches: Sequence[Any], input_scales: Mapping[str, Tensor]
) -> Iterator[Fitted]:
    """The caller puts each result into the model before it asks for the next. Given input scales are kept."""
    with evaluating(model):
        blocks, can_skip = trace_blocks(model, batches[0])
    replays = [Replay(model, batch, blocks if can_skip else []) for batch in batches]
    for block, stage in _stages(weights, blocks):
        hessians, ranges = _gather(model, replays, block, stage)
        static = {each.name: each.recipe for each in stage if each.recipe.activations == "static"}
        ranges.check(needed=[name for name in static if name not in input_scales])
        scales = {
            name: input_scales[name] if name in input_scales else ranges.input_scale(name, recipe)
            for name, recipe in static.items()
        }
        fits = _fit_matrices(stage, hessians)
        for weight in stage:
            yield _assemble(weight, fits.pop(weight.name, {}), scales.get(weight.name))


def _stages(weights: Sequence[Weight], blocks: Sequence[Block]) -> Iterator[tuple[Block | None, list[Weight]]]:
    """The weights that each pass gathers inputs for, and where it can stop. Those of no one block come first."""
    homes = collections.defaultdict(set)
    for block in blocks:
        for module in block.module.modules():
            homes[module].add(block)
    members: dict[Block | None, list[Weight]] = {home: [] for home in (None, *blocks)}
    for weight in weights:
        places = {place for owner in weight.owners for place in homes.get(owner.module, [None])}
        members[places.pop() if len(places) == 1 else None].append(weight)

    for home, own in members.items():
        stage: list[Weight] = []
        for weight in own:
            if stage and sum(map(_hessian_bytes, (*stage, weight))) > MOST_HESSIAN_BYTES:
                yield home, stage
                stage = []
            stage.append(weight)
        if stage:
            yield home, stage


def _hessian_bytes(weight: Weight) -> int:
    experts, _, inputs = _stack_of(weight).shape
    return 4 * experts * inputs**2


def _stack_of(weight: Weight) -> Tensor:
    """[experts, out, in], with one expert for a plain matrix."""
    matrices = as_matrices(weight.owners[0], weight.owners[0].parameter.detach())
    return matrices if matrices.ndim == 3 else matrices[None]


def _gather(
    model: nn.Module, replays: Sequence[Replay], block: Block | None, stage: Sequence[Weight]
) -> tuple[Hessians, InputRanges]:
    hessians, ranges = Hessians(), InputRanges()

    def record(name: str, expert: int | None, rows: Tensor) -> None:
        hessians.record(name, expert, rows)
        ranges.record(name, expert, rows)

    with evaluating(model):
        for replay in replays:
            with observing([weight.owners[0] for weight in stage], record):
                replay.run(block)
    return hessians, ranges


def _fit_matrices(stage: Sequence[Weight], hessians: Hessians) -> dict[str, dict[int, tuple[Tensor, Tensor]]]:
    """The data and scales of each matrix that enough inputs reached, by its weight's name and its expert."""
    weights = {weight.name: weight for weight in stage}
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
                values = [_stack_of(weights[name])[expert] for name, expert in alike]
                for (name, expert), fit in zip(alike, gptq.fit_matrices(values, factors, recipe), strict=True):
                    fits[name][expert] = fit
    return fits


def _assemble(weight: Weight, fits: Mapping[int, tuple[Tensor, Tensor]], input_scale: Tensor | None) -> Fitted:
    owner, recipe, stack = weight.owners[0], weight.recipe, _stack_of(weight)
    with torch.inference_mode(owner.parameter.is_inference()), torch.no_grad():
        parts = [
            fits.get(expert) or ops.quantize(matrix, recipe.dtype, *block_of(recipe), None, None, None, None)
            for expert, matrix in enumerate(stack)
        ]
        qdata = torch.stack([data.view(torch.uint8) for data, _ in parts]).view(recipe.dtype)
        scale = torch.stack([grid for _, grid in parts])
        if owner.parameter.ndim == 2:
            qdata, scale = qdata[0], scale[0]
        stored = Float8Tensor(qdata, scale, recipe, stack.dtype, input_scale)._with(transposed=is_transposed(owner))
    unfitted = len(stack) - len(fits)
    which = f"{unfitted} of {len(stack)} experts" if len(stack) > 1 else "it"
    return Fitted(weight, stored, f"too little data reached {which}" if unfitted else None)
