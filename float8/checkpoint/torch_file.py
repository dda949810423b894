"""What `torch.save` writes: a zip archive of one pickle and the storages that it refers to."""

import contextlib
import functools
import math
import struct
import threading
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint import pickles
from float8.checkpoint.lazy_tensors import Entry
from float8.checkpoint.pickles import Node
from float8.checkpoint.safetensors_file import memory_of
from float8.model.metadata import DTYPES, MAX_NESTING, CheckpointError, check_size, expect, sizes

_STORAGES = {
    "torch.storage.UntypedStorage": torch.uint8,
    **{
        f"torch.{kind}Storage": DTYPES[name]
        for kind, name in zip(
            ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"),
            ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"),
            strict=True,
        )
    },
    "torch.ComplexFloatStorage": torch.complex64,
}
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_FROM_TYPE, _WRAPPER = "torch._tensor._rebuild_from_type_v2", "torch._utils._rebuild_wrapper_subclass"
_GLOBALS = {*_STORAGES, *_TENSORS, *_PARAMETERS, _FROM_TYPE, _WRAPPER, *(f"torch.{name}" for name in DTYPES)}
_GLOBALS |= {"collections.OrderedDict", "torch.Size", "torch.Tensor", "torch.device", "torch.serialization._get_layout"}
_GLOBALS |= {"__builtin__.set", "_codecs.encode"}
_NUMBERS = {dtype for name, dtype in DTYPES.items() if not name.startswith(("q", "bits"))}


class TorchFile:
    """`values` holds each pickled object under its key. Keys of nested dicts are joined with dots."""

    def __init__(self, path: Path, stack: contextlib.ExitStack, more_globals: Collection[str]) -> None:
        self.path = path
        self.places: list[tuple] = []  # of the tensors described so far, by which ties are found
        self._stream = stack.enter_context(path.open("rb"))
        self._size = path.stat().st_size
        self._lock = threading.Lock()
        try:
            members = zipfile.ZipFile(self._stream).infolist()
        except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error):
            raise ValueError("the file is truncated or corrupt: its zip directory cannot be read") from None
        self._members = {member.filename.partition("/")[2]: member for member in members}
        if "byteorder" in self._members and self._read_record("byteorder") != b"little":
            raise ValueError("it was not saved in little-endian byte order")

        names: list[str] = []
        self.values: dict[str, Node] = {}
        try:
            root = pickles.parse(self._read_record("data.pkl"), names)
            self.values = dict(_flatten(expect(root, dict, "a checkpoint's pickled value"), "", set(), 1))
        except ValueError:
            self._refuse_unknown(names, more_globals)
            raise
        self._refuse_unknown(names, more_globals)

    def _refuse_unknown(self, names: list[str], more_globals: Collection[str]) -> None:
        if unknown := next((name for name in names if name not in _GLOBALS and name not in more_globals), None):
            seen: set[int] = set()
            key = next((key for key, value in self.values.items() if pickles.find(value, unknown, seen)), None)
            message = f"unknown pickle global {unknown}; only state dicts of dense and fp8 tensors are read"
            raise CheckpointError(message, self.path, key)

    def _extent(self, name: str) -> tuple[int, int]:
        """The start and size of a member. zipfile would read all that precedes a slice of it."""
        if (member := self._members.get(name)) is None:
            raise ValueError(f"the archive lacks {name}")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed, which torch.save never does")
        if not 0 <= member.header_offset <= self._size - 30:
            raise ValueError(f"the file is truncated or corrupt: {name} lies outside it")
        self._stream.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", self._stream.read(4)))
        if start + member.file_size > self._size:
            raise ValueError(f"the file is truncated inside {name}")
        return start, member.file_size

    def _read_record(self, name: str) -> bytes:
        start, size = self._extent(name)
        check_size(size)
        self._stream.seek(start)
        return self._stream.read(size)

    def tensor(self, node: Any) -> Entry:
        """The plain tensor that a node stands for."""
        node = unwrapped(node)
        if not is_tensor(node) or len(args := arguments(node)) < 6 + node.name.endswith("v3"):
            raise ValueError(f"expected a plain tensor, not {node!r}")
        storage = arguments(args[0])
        if len(storage) != 5 or getattr(storage[1], "name", "") not in _STORAGES:
            raise ValueError("a tensor's storage is not one that torch.save writes")
        dtype = dtype_of(args[6]) if node.name.endswith("v3") else _STORAGES[storage[1].name]
        if any(args[6 + node.name.endswith("v3") :]):
            raise ValueError("lazily conjugated or negated tensors are not read")
        (offset,) = sizes([args[1]], "a tensor's offset", least=0)
        shape = sizes(args[2], "a tensor's shape", least=0)
        strides = sizes(args[3], "a tensor's strides", len(shape), least=0)
        length = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        start, size = self._extent(f"data/{expect(storage[2], str, 'the name of a storage')}")
        if (length and (offset + length) * dtype.itemsize > size) or math.prod(filter(None, shape)) >= 2**48:
            raise ValueError(f"a tensor of shape {list(shape)} does not fit its storage of {size} bytes")
        self.places.append(place := (start + offset * dtype.itemsize, length, shape, strides, dtype))
        return Entry(shape, dtype, functools.partial(self._read_tensor, *place), self.path)

    def _read_tensor(self, start: int, length: int, shape: tuple, strides: tuple, dtype: torch.dtype) -> Tensor:
        flat = torch.empty(length, dtype=dtype, device="cpu")
        with self._lock:
            self._stream.seek(min(start, self._size))
            if self._stream.readinto(memory_of(flat)) != flat.nbytes:
                raise CheckpointError("the file was truncated while it was being read", self.path)
        return flat.as_strided(shape, strides)


def _flatten(mapping: dict, prefix: str, seen: set[int], depth: int) -> Iterator[tuple[str, Node]]:
    """Leaves out what is no object, such as a count of epochs."""
    if depth > MAX_NESTING or id(mapping) in seen:
        raise ValueError(f"its pickle repeats a dict, or is nested more than {MAX_NESTING} levels deep")
    seen.add(id(mapping))
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.", seen, depth + 1)
        elif isinstance(value, Node):
            yield f"{prefix}{key}", value


def arguments(node: Any) -> Any:
    return expect(node, Node, "a pickled object").args or ()


def unwrapped(node: Any) -> Node:
    """The tensor inside a Parameter, or inside a plain tensor that has attributes."""
    node = expect(node, Node, "a tensor")
    if node.name in _PARAMETERS and node.args:
        node = expect(node.args[0], Node, "a parameter's data")
    if node.name == _FROM_TYPE and len(args := arguments(node)) == 4 and getattr(args[0], "name", "") in _TENSORS:
        return Node(args[0].name, expect(args[2], tuple, "a tensor's arguments"))
    return node


def is_tensor(node: Node) -> bool:
    return node.name in _TENSORS


def is_subclass(node: Node) -> bool:
    return node.name == _FROM_TYPE


def subclass_parts(node: Any) -> tuple[str, torch.dtype, tuple[int, ...], dict[str, Any]]:
    """The class name, dtype, shape and attributes of a wrapper subclass."""
    node = unwrapped(node)
    if not is_subclass(node) or len(args := arguments(node)) != 4 or len(expect(args[2], tuple, "a subclass")) < 3:
        raise ValueError(f"expected a tensor subclass, not {node!r}")
    kind, shape = expect(args[1], Node, "a class").kind, sizes(args[2][2], "a tensor's shape", least=0)
    return kind, dtype_of(args[2][1]), shape, expect(args[3], dict, f"the state of a {kind}")


def dtype_of(node: Any) -> torch.dtype:
    if (dtype := DTYPES.get(expect(node, Node, "a dtype").kind)) not in _NUMBERS:
        raise ValueError(f"{node!r} is not a dtype that is read")
    return dtype
