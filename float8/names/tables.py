"""How an architecture's names are written down, and how they are looked up.

A table maps diffusers' name for a module or a parameter to the original one. What lies inside a module moves with it,
the longest match wins, and a name that nothing matches stays. `*` stands for a part of a name that has no dot, such as
a block's number. Names with spaces between them are layers that the other side joins along its outputs.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

Table = dict[str, str]


def within(own: str, original: str, table: Table) -> Table:
    """Renames a module, and applies the table to what lies inside it."""
    inside = {" ".join(f"{own}.{each}" for each in key.split()): f"{original}.{name}" for key, name in table.items()}
    return {own: original} | inside


class Link(NamedTuple):
    """Where one of a file's tensors or layers lies in the model."""

    names: tuple[str, ...]  # It joins these along its outputs.
    has_swapped_halves: bool = False
    part: int = 0  # The model joins it with others, as one of `parts` equal ones.
    parts: int = 1
    expert: int | None = None
    is_transposed: bool = False  # The model holds its experts as [in, out].

    @property
    def is_renaming(self) -> bool:
        """Whether the file holds the model's tensor as it is."""
        return self == Link(self.names[:1])


class Architecture(NamedTuple):
    table: Table
    other_spellings: tuple[Table, ...] = ()  # These are read, but never written.
    swapped: tuple[str, ...] = ()  # The original has the halves of these layers' outputs in the other order.

    def links(self, keys: Collection[str]) -> dict[str, Link]:
        """Returns the original key for all of diffusers' `keys`."""
        swapped = [_pattern(layer) for layer in self.swapped]
        return {
            original: Link(names, any(each.match(names[0]) for each in swapped))
            for original, names in _renamed(self.table, keys)
        }

    def all_links(self, keys: Collection[str]) -> dict[str, Link]:
        """Returns the links under every spelling that a file may have."""
        links = self.links(keys)
        for table in self.other_spellings:
            links = {k: link for k, link in self._replace(table=table).links(keys).items() if k not in keys} | links
        # ComfyUI saves a norm's scale as its weight.
        return links | {re.sub(r"\.scale$", ".weight", key): link for key, link in links.items() if key not in keys}


def _pattern(name: str) -> re.Pattern:
    return re.compile(re.escape(name).replace(r"\*", r"([^.]+)") + r"(\..+|)$")


def _renamed(table: Table, keys: Collection[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    rules = [(own, joined.split(), original) for joined, original in table.items() for own in joined.split()]
    rules.sort(key=lambda rule: (-rule[0].count("."), rule[0].count("*")))
    patterns = [(_pattern(own), joined, original) for own, joined, original in rules]
    for key in keys:
        for pattern, joined, original in patterns:
            if match := pattern.match(key):
                *stars, rest = match.groups()
                new_key, *names = (name.replace("*", "{}").format(*stars) + rest for name in (original, *joined))
                if all(name in keys for name in names):
                    yield new_key, tuple(names)
                    break
        else:
            yield key, (key,)
