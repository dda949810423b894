"""Experts that servers take one by one, in architectures for which transformers has no such conversion."""

import collections
import functools
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint.lazy_tensors import Checkpoint, stored_the_other_way
from float8.checkpoint.rearranging import Step, rearranged
from float8.names.language_models import ONE_EXPERT, PROJECTIONS, STACK
from float8.tensor import Float8Tensor

# Whether the model holds them as [experts, in, out]. Both architectures' dense checkpoints do.
_IS_TRANSPOSED = {"llama4": True, "qwen3_vl_moe": False}


def unconverted_architecture(model_type: Any) -> str | None:
    name = str(model_type).removesuffix("_text")
    return name if name in _IS_TRANSPOSED else None


def unstacked(checkpoint: Checkpoint, model: Any, dense_too: tuple[str, ...]) -> Checkpoint:
    """Splits fp8 experts, and in the architectures `dense_too` all. Others get their checkpoints' orientation."""
    if (architecture := unconverted_architecture(model.config.model_type)) is None:
        return checkpoint
    shapes = {name: parameter.shape for name, parameter in model.named_parameters() if STACK.fullmatch(name)}
    has_fp8 = {key.rpartition(".")[0] for key, entry in checkpoint.entries.items() if entry.recipe}
    steps = []
    for key in (key for key in checkpoint.entries if key in shapes):
        shape = checkpoint.entries[key].shape
        is_transposed = _IS_TRANSPOSED[architecture] or shape != shapes[key]
        if key.rpartition(".")[0] in has_fp8 or architecture in dense_too:
            steps.append(Step([key], functools.partial(_unstack, is_transposed)))
        elif not is_transposed and shape[-1] != shape[-2]:  # transformers would not turn a square back
            steps.append(Step([key], lambda tensors: {name: tensor.mT for name, tensor in tensors.items()}))
    return rearranged(checkpoint, steps)


def _unstack(is_transposed: bool, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    ((key, stack),) = tensors.items()
    stack = stack.mT if is_transposed else stack
    if isinstance(stack, Float8Tensor) and stack._layout.transposed:
        stack = stored_the_other_way(stack)
    experts, _, leaf = key.rpartition(".")
    return {
        f"{experts}.{index}.{name}.weight": part
        for index, expert in enumerate(stack.unbind())
        for name, part in zip(PROJECTIONS[leaf], expert.chunk(len(PROJECTIONS[leaf])), strict=True)
    }


def stacked(checkpoint: Checkpoint, model_type: str) -> Checkpoint:
    """The reverse, in the model's own orientation."""
    if (architecture := unconverted_architecture(model_type)) is None:
        return checkpoint
    counts: dict[str, int] = collections.defaultdict(int)
    for match in filter(None, map(ONE_EXPERT.fullmatch, checkpoint.entries)):
        counts[match["experts"]] = max(counts[match["experts"]], int(match["index"]) + 1)
    steps = []
    for experts, count in counts.items():
        for leaf, names in PROJECTIONS.items():
            keys = [
                f"{experts}.{i}.{name}.weight" for i in range(min(count, len(checkpoint.entries))) for name in names
            ]
            if all(key in checkpoint.entries for key in keys):  # or the stack is reported as missing
                stack = functools.partial(_stack, f"{experts}.{leaf}", len(names), _IS_TRANSPOSED[architecture])
                steps.append(Step(keys, stack))
    return rearranged(checkpoint, steps)


def _stack(key: str, parts_each: int, is_transposed: bool, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    parts = list(tensors.values())
    stack = torch.cat([torch.stack(parts[start::parts_each]) for start in range(parts_each)], dim=1)
    return {key: stack.mT if is_transposed else stack}
