"""Running a user's model on a user's batches, and leaving it as it was."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def check_batches(batches: Iterable[Any]) -> None:
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("batches takes several batches; put a single one in a list")
    if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be the model's inputs, in a list or any iterable, not {batches!r}")


def arguments_of(batch: Any) -> tuple[tuple, dict[str, Any]]:
    """A batch is a dict of keyword arguments, a tuple or list of arguments, or the one argument."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


def call(model: nn.Module, batch: Any) -> Any:
    args, kwargs = arguments_of(batch)
    return model(*args, **kwargs)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, gradients or compiled code."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
