"""Reads a pickle as data, at a cost in line with its size. Nothing that it names is imported or called.

Python's own unpicklers hash, copy and allocate whatever a file asks for, so a few bytes can hang or crash them.
"""

import io
import pickletools
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from float8.metadata import DTYPES, MAX_NESTING, expect, sizes

_TYPED_STORAGES = {"Bool": "bool", "Byte": "uint8", "Char": "int8"} | {
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    **{kind: kind.lower() for kind in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short")},
}
# A storage class comes to the dtype that it holds.
_DTYPE_GLOBALS = {
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items() if not name.startswith(("q", "bits"))},
    **{f"torch.{kind}Storage": getattr(torch, name) for kind, name in _TYPED_STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
}
_SIZE, _ORDERED_DICT = "torch.Size", "collections.OrderedDict"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "BYTEARRAY8"}
_LITERALS |= {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"}


@dataclass(eq=False, repr=False)
class StandIn:
    """Stands for a pickled global, with the arguments that it was called with and the state given to the result."""

    name: str  # with its module
    args: tuple = ()
    state: Any = None

    @property
    def class_name(self) -> str:
        return self.name.rpartition(".")[2]

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclass(eq=False)
class Storage:
    """Refers to data that the file holds outside the pickle."""

    key: str
    dtype: torch.dtype
    length: int  # in elements
    offset: int = 0  # before torch 0.4, a storage could be a view of another


@dataclass(eq=False)
class _OtherKey:
    """Wraps a dict's key that is no string. It is hashed by identity, since hashing a tuple has no bound."""

    value: Any

    def __str__(self) -> str:
        return reprlib.repr(self.value)


class Unpickler:
    """Turns a pickle into dicts, lists, tuples, scalars, dtypes, StandIns and Storages. A set becomes a list."""

    def __init__(self, stream: io.BytesIO) -> None:
        self.globals: list[str] = []  # that became StandIns
        self.storages: list[Storage] = []
        self._stream, self._start, self._dict_items = stream, stream.tell(), 0
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []  # the stacks below each open MARK
        self._memo: dict[str, Any] = {}  # by decimal text, since a file could choose integers whose hashes collide

    def load(self) -> Any:
        """Reads one pickle, and leaves the stream at its end."""
        try:
            for opcode, argument, _ in pickletools.genops(self._stream):
                self._run(opcode.name, argument)
            (value,) = self._stack
        except (ValueError, LookupError, OverflowError) as error:
            raise ValueError(f"its pickle is truncated or corrupt ({str(error)[:200]})") from None
        # Whatever walks the value meets a shared part once for each reference to it.
        if _measure(value, 0, {})[0] > 8 * (self._stream.tell() - self._start) + 100_000:
            raise ValueError("its pickle repeats a dict, list or tuple too many times")
        return value

    def _run(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marked.append(self._stack)
                self._stack = []
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[str(len(self._memo) if argument is None else argument)] = self._stack[-1]
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                expect(self._stack[-1], list, "what is appended to").extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                self._set_items(self._stack[-1], zip(items[::2], items[1::2], strict=True))
            case "BUILD":
                state, target = self._stack.pop(), self._stack[-1]
                if not isinstance(target, dict):  # a state dict's attributes are its modules' versions
                    expect(target, StandIn, "what is given a state").state = state
            case _:
                value = self._value(opcode, argument)  # which may switch to the stack below a MARK
                self._stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS or opcode in _CONSTANTS:
            return _CONSTANTS.get(opcode, argument)
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[str(argument)]
            case "SHORT_BINSTRING" | "BINSTRING":  # Python 2's strings, which pickletools takes for Latin-1
                return argument.encode("latin-1").decode()
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "FROZENSET":
                return self._pop_to_mark()
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "GLOBAL":
                return self._global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._global(*self._pop(2))
            case "REDUCE" | "NEWOBJ":
                return self._call(*self._pop(2))
            case "BINPERSID":
                return self._storage(self._stack.pop())
        raise ValueError(f"a state dict has no use for the opcode {opcode}")

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _set_items(self, mapping: Any, pairs: Iterable[Any]) -> None:
        expect(mapping, dict, "what is given items")
        for pair in pairs:
            key, value = expect(pair, list | tuple, "an item of a dict")
            self._dict_items += 1
            if self._dict_items > self._stream.tell() - self._start:
                raise ValueError("its dicts have more items than it has bytes")
            if isinstance(key, str) and key in mapping:
                raise ValueError(f"a dict has the key {reprlib.repr(key)} twice")
            mapping[key if isinstance(key, str) else _OtherKey(key)] = value

    def _global(self, module: Any, name: Any) -> Any:
        if not all(isinstance(part, str) and len(part) < 200 for part in (module, name)):
            raise ValueError("a global has no proper name")
        if (name := f"{module}.{name}") in _DTYPE_GLOBALS:
            return _DTYPE_GLOBALS[name]
        if name not in (_SIZE, _ORDERED_DICT):
            self.globals.append(name)
        return StandIn(name)

    def _call(self, function: Any, args: Any) -> Any:
        name, args = expect(function, StandIn, "what is called").name, expect(args, tuple, "a call's arguments")
        if name == _SIZE:
            return expect(args[0], tuple, "a shape")
        if name == _ORDERED_DICT:
            mapping: dict[Any, Any] = {}
            self._set_items(mapping, expect(args[0], list, "a dict's items") if args else ())  # Python 2 passes them
            return mapping
        return StandIn(name, args)

    def _storage(self, reference: Any) -> Storage:
        match reference:
            case ("storage", dtype, key, _, length) | ("storage", dtype, key, _, length, None):
                offset = 0
            case ("storage", dtype, key, _, length, (_, offset, _)):
                pass
            case _:
                raise ValueError("it refers to something that is not a storage")
        key, dtype = expect(key, str, "a storage's key"), expect(dtype, torch.dtype, "a storage's type")
        self.storages.append(Storage(key, dtype, *sizes([length, offset], "a storage's extent", least=0)))
        return self.storages[-1]


def contents(value: Any) -> Iterator[Any]:
    """Yields the value, and all that is inside it."""
    yield value
    for part in _parts(value):
        yield from contents(part)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, StandIn):
        return value.args, value.state
    if isinstance(value, _OtherKey):
        return [value.value]
    return value if isinstance(value, list | tuple) else ()


def _measure(value: Any, level: int, measured: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Returns the size and the depth that a value would have if none of its parts were shared."""
    if isinstance(value, str | bytes | bytearray):
        return 1 + len(value) // 64, 0
    if not isinstance(value, dict | list | tuple | StandIn | _OtherKey):
        return 1, 0
    if id(value) not in measured and level < MAX_NESTING:
        parts = [_measure(part, level + 1, measured) for part in _parts(value)]
        measured[id(value)] = 1 + sum(size for size, _ in parts), 1 + max((depth for _, depth in parts), default=0)
    if id(value) not in measured or level + measured[id(value)][1] > MAX_NESTING:
        raise ValueError(f"its pickle is nested more than {MAX_NESTING} levels deep")
    return measured[id(value)]
