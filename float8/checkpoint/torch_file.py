"""What `torch.save` writes: a zip archive of one pickle and the storages that it refers to."""

import functools
import io
import itertools
import math
import struct
import zipfile
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import torch
from torch import Tensor

from float8.checkpoint.data_file import DataFile
from float8.checkpoint.lazy_tensors import Entry
from float8.checkpoint.pickles import StandIn, Unpickler, mentions
from float8.model.metadata import MAX_NESTING, CheckpointError, check_size, expect, sizes
from float8.model.selection import span

_TENSOR_V2, _TENSOR_V3 = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_GLOBALS = {_TENSOR_V2, _TENSOR_V3, *_PARAMETERS, SUBCLASS, "torch._utils._rebuild_wrapper_subclass", "torch.Tensor"}
_GLOBALS |= {"torch.device", "torch.serialization._get_layout", "__builtin__.set", "_codecs.encode"}
_ZIP_ERRORS = (zipfile.BadZipFile, RuntimeError, OSError, struct.error)


class TorchFile:
    """`values` holds each pickled object under its key. Keys of nested dicts are joined with dots."""

    def __init__(self, file: DataFile, stream: BinaryIO, more_globals: Collection[str]) -> None:
        """Tensors are described while `stream` is open, and may be read later."""
        self.path, self._file, self._stream = file.path, file, stream
        self.places: list[tuple] = []  # of the tensors described so far, by which ties are found
        try:
            self._archive = zipfile.ZipFile(self._stream)
        except _ZIP_ERRORS:
            raise ValueError("the file is truncated or corrupt: its zip directory cannot be read") from None
        self._members = {member.filename.partition("/")[2]: member for member in self._archive.infolist()}
        if "byteorder" in self._members and self._read_record("byteorder") != b"little":
            raise ValueError("it was not saved in little-endian byte order")

        unpickler = Unpickler(io.BytesIO(data := self._read_record("data.pkl")))
        unpickler.known = {*_GLOBALS, *more_globals}
        self.values: dict[str, StandIn] = {}
        try:
            self.values = _flatten(unpickler.load(), len(data))
        finally:  # an unknown global is the likely cause of any other error
            if unknown := unpickler.unknown:
                key = next((key for key, value in self.values.items() if mentions(value, unknown)), None)
                message = f"unknown pickle global {unknown}; only state dicts of dense and fp8 tensors are read"
                raise CheckpointError(message, self.path, key)

    def _seek(self, name: str) -> int:
        """Goes to a member's first byte, and returns its size. zipfile would read all that precedes a slice of it."""
        if (member := self._members.get(name)) is None or member.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"the archive lacks {name}, or has compressed it, which torch.save never does")
        try:
            self._archive.open(member).close()
        except _ZIP_ERRORS:
            raise ValueError(f"the file is truncated or corrupt at {name}") from None
        return member.file_size

    def _read_record(self, name: str) -> bytes:
        check_size(size := self._seek(name))
        return self._stream.read(size)

    def tensor(self, value: Any) -> Entry:
        """The plain tensor that a pickled object stands for."""
        match value := unwrapped(value):
            case StandIn(args=(["storage", dtype, str(record), _, _], offset, shape, strides, _, _, *flags)):
                dtype = flags.pop(0) if value.name == _TENSOR_V3 and flags else dtype
            case _:
                raise ValueError(f"expected a plain tensor, not {value!r}")
        if any(flags):
            raise ValueError("lazily conjugated or negated tensors are not read")
        dtype, shape = expect(dtype, torch.dtype, "a tensor's dtype"), sizes(shape, "a tensor's shape", least=0)
        (offset,) = sizes([offset], "a tensor's offset", least=0)
        strides = sizes(strides, "a tensor's strides", len(shape), least=0)
        length = span(shape, strides)
        size, start = self._seek(f"data/{record}"), self._stream.tell()
        if (length and (offset + length) * dtype.itemsize > size) or math.prod(filter(None, shape)) >= 2**48:
            raise ValueError(f"a tensor of shape {list(shape)} does not fit its storage of {size} bytes")
        self.places.append(place := (start + offset * dtype.itemsize, length, shape, strides, dtype))
        return Entry(shape, dtype, functools.partial(self._read_tensor, *place), self.path)

    def _read_tensor(self, start: int, length: int, shape: tuple, strides: tuple, dtype: torch.dtype) -> Tensor:
        return self._file.read(start, length, dtype).as_strided(shape, strides)


def _items(mapping: dict, prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING:
        raise ValueError(f"its pickle is nested more than {MAX_NESTING} levels deep")
    for key, value in dict.items(mapping):
        yield f"{prefix}{key}", value
        if isinstance(value, dict) and value:
            yield from _items(value, f"{prefix}{key}.", depth + 1)


def _flatten(root: Any, pickle_size: int) -> dict[str, StandIn]:
    """Leaves out what is no object, such as a count of epochs."""
    items = _items(expect(root, dict, "a checkpoint's pickled value"))
    found = {key: unwrapped(value) for key, value in itertools.islice(items, pickle_size) if isinstance(value, StandIn)}
    if next(items, None):  # more keys than bytes
        raise ValueError("its pickle repeats a dict too many times")
    return found


def unwrapped(value: Any) -> Any:
    """The tensor inside a Parameter, or inside a plain tensor that has attributes."""
    if isinstance(value, StandIn) and value.name in _PARAMETERS and value.args:
        value = expect(value.args[0], StandIn, "a parameter's data")
    match value:
        case StandIn(args=(type() as rebuild, _, tuple(arguments), _)) if is_tensor(rebuild):
            return rebuild(*arguments)
    return value


def is_tensor(value: Any) -> bool:
    return getattr(value, "name", None) in (_TENSOR_V2, _TENSOR_V3)
