"""Running a user's model on a user's batches, and leaving it as it was."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def check_batches(batches: Iterable[Any]) -> None:
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("batches takes several batches; put a single one in a list")
    if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be the model's inputs, in a list or any iterable, not {batches!r}")


def arguments_of(batch: Any) -> tuple[tuple, dict[str, Any]]:
    """Unpacks a batch, which is a dict of keyword arguments, a tuple or list of arguments, or the one argument."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


class _CopyingTensors(TorchFunctionMode):
    """Copies tensors for `deepcopy`. torch's own way refuses one with a history, and copies a slice's whole storage."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is Tensor.__deepcopy__:
            return self._convert(args[0].detach())
        return function(*args, **(kwargs or {}))


def copy_of(batch: Any, convert: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """Returns a batch that shares nothing with this one, not even a cache. `convert` makes each tensor's copy."""
    args, kwargs = arguments_of(batch)
    try:
        with _CopyingTensors(convert):
            return copy.deepcopy(kwargs or args)
    except (TypeError, copy.Error, pickle.PicklingError) as error:
        raise TypeError(
            f"each run needs its own copy of a batch, since a model may write to it, but this one has none: {error}"
        ) from error


def call(model: nn.Module, batch: Any, convert: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """Runs the model on a copy of the batch, since a forward may write to its input or extend a cache."""
    args, kwargs = arguments_of(copy_of(batch, convert))
    return model(*args, **kwargs)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Runs the block without dropout, gradients or compiled code."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
