"""Reads a pickle as data. Nothing that it names is imported or called, so it matters not what is installed."""

import collections
import gc
import pickle
from collections.abc import Collection
from typing import Any

import torch

from float8.model.metadata import DTYPES

_TYPED_STORAGES = {"Bool": "bool", "Byte": "uint8", "Char": "int8", "ComplexFloat": "complex64"} | {
    kind: kind.lower() for kind in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short")
}
# Globals that are plain data, and that a pickle cannot alter. A storage class comes to the dtype that it holds.
_DATA = {
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items() if not name.startswith(("q", "bits"))},
    **{f"torch.{kind}Storage": getattr(torch, name) for kind, name in _TYPED_STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.Size": tuple,
    "collections.OrderedDict": collections.OrderedDict,
}


class StandIn:
    """Any other global becomes a subclass of this, so calling it only records the arguments."""

    name: str  # with its module
    args: tuple
    state: Any = None

    def __new__(cls, *args: Any) -> "StandIn":
        (self := super().__new__(cls)).args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"<{self.name}>"


def stand_in(name: str) -> Any:
    return type(name.rpartition(".")[2], (StandIn,), {"name": name})


class Unpickler(pickle._Unpickler):  # the one in C allocates as large a memo as a corrupt index asks for
    known: Collection[str] = ()
    unknown: str | None = None  # the first global that is neither data nor known

    def find_class(self, module: str, name: str) -> Any:
        if (name := f"{module}.{name}") not in _DATA and name not in self.known:
            self.unknown = self.unknown or name
        return _DATA.get(name) or stand_in(name)

    def persistent_load(self, storage: Any) -> Any:
        return storage

    def load(self) -> Any:
        try:
            return super().load()
        except Exception as error:  # noqa: BLE001  # pickle documents no limit on what bad opcodes raise
            raise ValueError(f"its pickle is corrupt ({error})") from None


def mentions(value: Any, name: str) -> bool:
    """Whether the global is anywhere in `value`."""
    pending, seen = [value], set()
    for item in pending:
        if id(item) not in seen and isinstance(item, StandIn | dict | list | tuple):
            seen.add(id(item))
            pending += (item.args, item.state) if isinstance(item, StandIn) else gc.get_referents(item)
    return any(getattr(item, "name", None) == name for item in pending)
