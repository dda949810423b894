"""Globs that choose a recipe, or none, for some of a model's layers."""

import collections
import fnmatch
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from float8._compat._torch import COMPILED_CHILD
from float8.recipe import Recipe

Overrides = Mapping[str, Recipe | None]

_WILDCARDS = re.compile(r"\*|\?|\[!?\]?[^\]]*\]")


class Override(NamedTuple):
    glob: str
    recipe: Recipe | None
    is_named: bool  # the glob spells out the weight or its module, and does not just cover what is around it


def check_overrides(overrides: Overrides) -> None:
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides must be a dict from globs to a float8.Recipe or None, not {overrides!r}")
    for glob, recipe in overrides.items():
        if not isinstance(glob, str) or not isinstance(recipe, Recipe | None):
            raise TypeError(f"overrides maps a glob to a float8.Recipe or None, not {glob!r} to {recipe!r}")


def covers(glob: str, name: str) -> bool:
    """Tells whether the glob matches a tensor's name, or that of a module that it is in."""
    paths = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
    return any(fnmatch.fnmatchcase(path, glob) for path in paths)


class Matcher:
    """Finds the globs that cover each of a model's weights.

    There may be a glob for every layer. So each is tried only on the names that have all trigrams of its plain text.
    """

    def __init__(self, overrides: Overrides, names: Sequence[str]) -> None:
        self._overrides, self._order = overrides, {glob: position for position, glob in enumerate(overrides)}
        self._globs: dict[str, list[str]] = collections.defaultdict(list)  # that cover each name
        everything = set(_spellings(names)) if overrides else set()
        having = collections.defaultdict(set)
        for name in everything:
            for trigram in _trigrams(name):
                having[trigram].add(name)
        for glob in overrides:
            needed = [having[trigram] for text in _WILDCARDS.split(glob) for trigram in _trigrams(text)]
            for name in set.intersection(*sorted(needed, key=len)) if needed else everything:
                if covers(glob, name):
                    self._globs[name].append(glob)

    def matching(self, names: Sequence[str], heads: Sequence[str]) -> list[Override]:
        """Returns, in order, the globs that cover a weight with these names, which is a part of these `heads`."""
        own = _spellings([*names, *(name.rpartition(".")[0] for name in names), *heads])
        globs = {glob for name in _spellings(names) for glob in self._globs.get(name, ())}
        return [
            Override(glob, self._overrides[glob], _spells_out(glob, own))
            for glob in sorted(globs, key=self._order.__getitem__)
        ]


def _spellings(names: Sequence[str]) -> list[str]:
    """Returns the spellings of a name, since a glob may leave out torch.compile's wrapper."""
    return [*names, *(name.replace(f"{COMPILED_CHILD}.", "") for name in names)]


def _spells_out(glob: str, names: Sequence[str]) -> bool:
    return glob.rpartition(".")[2] != "*" and any(fnmatch.fnmatchcase(name, glob) for name in names)


def _trigrams(text: str) -> set[str]:
    return {text[start : start + 3] for start in range(len(text) - 2)}
