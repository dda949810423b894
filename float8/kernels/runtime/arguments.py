"""Every compiled kernel takes one struct. Its layout is read from the kernel's source, so that it is written once."""

import functools
import re
import struct
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

_SCALARS = {"int": "i", "u32": "I", "i64": "q", "DType": "q", "float": "f", "double": "d", "u8": "B"}
_DECLARATION = re.compile(r"^  (?:const )?([\w:]+)([^;(){}=\n]+);", re.MULTILINE)


class Struct:
    """A struct from the first of `texts` that defines it. A member that is a struct itself is given as bytes.

    An array of structs has to come last. It is left out, and the caller appends as many elements as it has.
    """

    def __init__(self, name: str, texts: Sequence[str]) -> None:
        pattern = rf"^struct (?:alignas\((\d+)\) )?{name}(?: : (\w+))? {{\n(.*?)^}};"
        found = next(filter(None, (re.search(pattern, text, re.MULTILINE | re.DOTALL) for text in texts)))
        self.alignment, self.format = int(found[1] or 1), ""
        self.offsets: dict[str, int] = {}
        if found[2]:
            base = Struct(found[2], texts)
            self.alignment, self.format, self.offsets = max(self.alignment, base.alignment), base.format, base.offsets
        for type_name, declarators in _DECLARATION.findall(found[3]):
            for pointer, field, length in re.findall(r"(\*?)\s*(\w+)(?:\[(\w+)\])?", declarators):
                if pointer or type_name in _SCALARS:
                    code = "P" if pointer else _SCALARS[type_name]
                    self._add(field, f"{length}s" if length else code, struct.calcsize(code))
                elif not length:
                    member = Struct(type_name, texts)
                    self._add(field, f"{struct.calcsize(member.format)}s", member.alignment)
        self._pad_to(self.alignment)

    def _pad_to(self, alignment: int) -> None:
        self.format += f"{-struct.calcsize(self.format) % alignment}x"

    def _add(self, field: str, code: str, alignment: int) -> None:
        self._pad_to(alignment)
        self.offsets[field] = struct.calcsize(self.format)
        self.alignment, self.format = max(self.alignment, alignment), self.format + code

    def pack(self, **fields: Any) -> bytes:
        return struct.pack(self.format, *(dict.fromkeys(self.offsets) | fields).values())

    def packer(self, **constants: Any) -> Callable[..., bytes]:
        """Returns the function that packs the struct, given its other fields. A missing or unknown field is an error.

        It runs on every launch. With the fields as its parameters it takes a third of the time that a dict would.
        """
        if unknown := constants.keys() - self.offsets.keys():
            raise TypeError(f"the struct has no field {unknown.pop()!r}")
        others = tuple(field for field in self.offsets if field not in constants)
        return eval(_packing(others, tuple(self.offsets)), constants | {"_pack": struct.Struct(self.format).pack})


@functools.cache
def _packing(parameters: tuple[str, ...], fields: tuple[str, ...]) -> CodeType:
    return compile(f"lambda {', '.join(parameters)}: _pack({', '.join(fields)})", "<packer>", "eval")
