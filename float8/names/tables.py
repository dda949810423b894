"""How an architecture's names are written down, and how they are looked up.

A table maps diffusers' name for a module or a parameter to the original one. What lies inside a module moves with it,
the longest match wins, and a name that nothing matches stays. `*` stands for a part of a name that has no dot, such as
a block's number. Names with spaces between them are layers that the other side joins along its outputs.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Table = dict[str, str]


def within(own: str, original: str, table: Table) -> Table:
    """Renames a module, and applies the table to what lies inside it."""

    def inside(module: str, names: str) -> str:
        return " ".join(f"{module}.{name}" for name in names.split())

    return {own: original} | {inside(own, names): inside(original, others) for names, others in table.items()}


class Link(NamedTuple):
    """Says where one of a file's tensors or layers lies in the model."""

    names: tuple[str, ...]  # It joins these along its outputs.
    order: tuple[int, ...] = ()  # The model takes the file's equal runs of outputs in this order.
    part: int = 0  # The model joins it with others, as one of `parts` equal ones.
    parts: int = 1
    expert: int | None = None
    is_transposed: bool = False  # The model holds its experts as [in, out].
    shape: tuple[int, ...] = ()  # The file gives the same values this shape.
    head_size: int = 0  # The joined layers take turns, with this many outputs each.

    @property
    def is_renaming(self) -> bool:
        """Tells whether the file holds the model's tensor as it is."""
        return self == Link(self.names[:1])

    def in_model_order(self, rows: Tensor) -> Tensor:
        return _reordered(rows, self.order)

    def in_file_order(self, rows: Tensor) -> Tensor:
        return _reordered(rows, tuple(map(self.order.index, range(len(self.order)))))


def _reordered(rows: Tensor, order: tuple[int, ...]) -> Tensor:
    if not order:
        return rows
    runs = rows.chunk(len(order))
    return torch.cat([runs[index] for index in order])


class Architecture(NamedTuple):
    """The tables of one class of diffusers. In every field, a name also stands for what lies inside it."""

    table: Table
    other_spellings: tuple[Table, ...] = ()  # These are read, but never written.
    swapped: tuple[str, ...] = ()  # The original has the halves of these layers' outputs in the other order.
    orders: Mapping[str, tuple[int, ...]] = {}  # These layers' outputs are in yet another order, as in `Link`.
    shapes: Mapping[str, tuple[int, ...]] = {}  # The original has these shapes for the same values.
    unused: tuple[str, ...] = ()  # These original keys change no result, or belong to another of a pipeline's models.
    markers: Mapping[str, str] = {}  # Each empty tensor tells ComfyUI what a switch of the config tells diffusers.
    diffsynth_head_size: int = 0  # DiffSynth's LoRAs have q, k and v head by head.
    comfyui_tensors: Callable[[Mapping[str, Any]], dict[str, Tensor]] | None = None  # It makes these of the config.
    comfyui_config: Mapping[str, Any] = {}  # ComfyUI cannot tell this from the tensors, and reads it from the header.
    comfyui_also_needs: str = ""  # It wants these in the same file, but diffusers keeps them in another model.

    def links(self, keys: Collection[str]) -> dict[str, Link]:
        """Returns the original keys for all of diffusers' `keys`."""
        orders = {**dict.fromkeys(self.swapped, (1, 0)), **self.orders}
        return {
            original: link._replace(order=_lookup(link.names[0], orders), shape=_lookup(link.names[0], self.shapes))
            for original, link in _renamed(self.table, keys)
        }

    def switched_on_by(self, keys: Collection[str]) -> dict[str, bool]:
        """Returns the settings of the config that markers among a file's keys ask for."""
        return {self.markers[name]: True for key in keys if (name := key.rpartition(".")[2]) in self.markers}

    def all_links(self, keys: Collection[str]) -> dict[str, Link]:
        """Returns the links under every spelling that a file may have."""
        links = self.links(keys)
        for table in self.other_spellings:
            links = {k: link for k, link in self._replace(table=table).links(keys).items() if k not in keys} | links
        # ComfyUI saves a norm's scale as its weight.
        return links | {re.sub(r"\.scale$", ".weight", key): link for key, link in links.items() if key not in keys}


# They go by the name of diffusers' class. Where the tables depend on the model, a function takes its keys and config.
Architectures = dict[str, Architecture | Callable[[Collection[str], Mapping[str, Any]], Architecture]]


def is_within(key: str, *names: str) -> bool:
    return any(_pattern(name).match(key) for name in names)


def _lookup(key: str, values: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    return next((value for name, value in values.items() if is_within(key, name)), ())


@functools.cache
def _pattern(name: str) -> re.Pattern:
    return re.compile(re.escape(name).replace(r"\*", r"([^.]+)") + r"(\..+|)$")


def _renamed(table: Table, keys: Collection[str]) -> Iterator[tuple[str, Link]]:
    rules = [(own, joined.split(), original.split()) for joined, original in table.items() for own in joined.split()]
    rules.sort(key=lambda rule: (-rule[0].count("."), -len(rule[0].replace("*", ""))))
    for key in keys:
        for own, joined, originals in rules:
            if (match := _pattern(own).match(key)) and all(name in keys for name in _filled(joined, match)):
                for part, original in enumerate(_filled(originals, match)):
                    yield original, Link(_filled(joined, match), part=part, parts=len(originals))
                break
        else:
            yield key, Link((key,))


def _filled(names: list[str], match: re.Match) -> tuple[str, ...]:
    """Gives the names what the stars matched, and the rest of the key."""
    *stars, rest = match.groups()
    return tuple(name.replace("*", "{}").format(*stars) + rest for name in names)
