"""Describes the tensors in a file that `torch.save` wrote."""

import functools
import math
import reprlib
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import torch
from torch import Tensor

from float8.checkpoint.io.data_file import DataFile
from float8.checkpoint.io.pickles import StandIn, Storage, Unpickler, contents
from float8.checkpoint.io.torch_containers import container_of
from float8.checkpoint.lazy_tensors import Entry, tensor_shape
from float8.metadata import CheckpointError, expect, sizes
from float8.model.selection import span

_TENSOR_V3 = "torch._utils._rebuild_tensor_v3"
_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", _TENSOR_V3)
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_PARAMETERS |= {"torch.nn.parameter.Parameter"}
SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_GLOBALS = {*_TENSORS, *_PARAMETERS, SUBCLASS, "torch._utils._rebuild_wrapper_subclass", "torch.Tensor"}
# Settings of a training run, which are left out.
_GLOBALS |= {"torch.device", "torch.serialization._get_layout", "_codecs.encode", "collections.Counter"}
_GLOBALS |= {f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("set", "bytearray", "complex")}

_MAX_NAME_LENGTH = 1000
_MAX_EXPANSION, _FREE_BYTES = 16, 64 * 2**20


class TorchFile:
    """Holds each pickled object in `values`, under the keys and indices that lead to it, joined with dots."""

    def __init__(self, file: DataFile, stream: BinaryIO, more_globals: Collection[str]) -> None:
        self.path, self._file = file.path, file
        self.places: list[tuple] = []  # of the tensors described so far, by which ties are found
        stream.seek(0)
        if (kind := container_of(stream.read(64))) is None:
            raise ValueError("it is not a file that torch.save wrote")
        container = kind(stream, file.size)
        unpickler, known = Unpickler(container.pickle), {*_GLOBALS, *more_globals}
        self.values: dict[str, StandIn] = {}
        try:
            for name, value in _named_objects(expect(unpickler.load(), dict, "a checkpoint's pickled value"), ()):
                if name in self.values:
                    raise CheckpointError("two of its nested values come to this name", self.path, name)
                self.values[name] = value
        finally:  # an unknown global is the likely cause of any other error
            if unknown := next((name for name in unpickler.globals if name not in known), None):
                message = f"unknown pickle global {unknown}; only state dicts of dense and fp8 tensors are read"
                raise CheckpointError(message, self.path, self._name_holding(unknown))
        self._extents = container.locate(unpickler.storages)
        self._unclaimed = dict.fromkeys(unpickler.storages)
        self._costs: dict[tuple, int] = {}  # of reading each distinct tensor, in bytes

    def _name_holding(self, wanted: Storage | str) -> str | None:
        """Returns the name of the first value that has this storage or global inside it."""
        for name, value in self.values.items():
            if any(wanted is part or (isinstance(part, StandIn) and part.name == wanted) for part in contents(value)):
                return name
        return None

    def tensor(self, value: Any) -> Entry:
        """Describes the plain tensor that a pickled object stands for."""
        match value := unwrapped(value):
            case StandIn(args=(Storage() as storage, offset, shape, strides, *rest)) if is_tensor(value):
                flags = rest[2:]  # after requires_grad and the hooks
                dtype = flags.pop(0) if value.name == _TENSOR_V3 and flags else storage.dtype
            case _:
                raise ValueError(f"expected a plain tensor, not {reprlib.repr(value)}")
        if any(flags):
            raise ValueError("lazily conjugated or negated tensors are not read")
        dtype, shape = expect(dtype, torch.dtype, "a tensor's dtype"), tensor_shape(shape)
        (offset,) = sizes([offset], "a tensor's offset", least=0)
        strides = sizes(strides, "a tensor's strides", len(shape), least=0)
        extent, length = self._extents[storage.key], span(shape, strides)
        start = extent.start + storage.offset * storage.dtype.itemsize + offset * dtype.itemsize
        if length and start + length * dtype.itemsize > extent.stop:
            raise ValueError(f"a tensor of shape {list(shape)} does not fit its storage of {len(extent)} bytes")
        self._unclaimed.pop(storage, None)
        self.places.append(place := (start, length, shape, strides, dtype))
        # The gaps of a strided view are read but not kept, and so count for less.
        self._costs[place] = max(math.prod(filter(None, shape)), length // 64) * dtype.itemsize
        return Entry(shape, dtype, functools.partial(self._read_tensor, *place), self.path)

    def check_tensors(self) -> None:
        """Checks that no tensor was left undescribed, and that their size is in line with the file's."""
        for storage in self._unclaimed:
            message = "it holds a tensor that would be dropped, as one in a set or in another tensor's attribute is"
            raise CheckpointError(message, self.path, self._name_holding(storage))
        if sum(self._costs.values()) > _MAX_EXPANSION * self._file.size + _FREE_BYTES:
            message = f"its tensors are views that repeat its data more than {_MAX_EXPANSION} times over"
            raise CheckpointError(message, self.path)

    def _read_tensor(self, start: int, length: int, shape: tuple, strides: tuple, dtype: torch.dtype) -> Tensor:
        view = self._file.read(start, length, dtype).as_strided(shape, strides)
        return view.clone() if view.numel() < length else view  # or some columns would keep their whole matrix alive


def _named_objects(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, StandIn]]:
    """Yields each pickled object under its dotted name. Plain values, such as a count of epochs, are left out."""
    if isinstance(value, StandIn):
        if sum(map(len, keys)) > _MAX_NAME_LENGTH:
            raise ValueError(f"a name in its pickle is longer than {_MAX_NAME_LENGTH} characters")
        yield ".".join(keys), value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_objects(item, (*keys, str(key)))


def unwrapped(value: Any) -> Any:
    """Returns the tensor inside a Parameter, or inside a plain tensor that has attributes."""
    if isinstance(value, StandIn) and value.name in _PARAMETERS and value.args:
        value = expect(value.args[0], StandIn, "a parameter's data")
    match value:
        case StandIn(args=(StandIn() as rebuild, _, tuple(arguments), _)) if is_tensor(rebuild):
            return StandIn(rebuild.name, arguments)
    return value


def is_tensor(value: Any) -> bool:
    return isinstance(value, StandIn) and value.name in _TENSORS
