"""Globs that choose a recipe, or none, for some of a model's layers."""

import fnmatch
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from float8.recipe import Recipe

Overrides = Mapping[str, Recipe | None]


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
    """Whether the glob matches a tensor's name, or that of a module that it is in."""
    paths = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
    return any(fnmatch.fnmatchcase(path, glob) for path in paths)


def matching(overrides: Overrides, names: Sequence[str]) -> list[Override]:
    """Those that cover a weight with these names, in their order."""
    names = [*names, *(name.replace("_orig_mod.", "") for name in names)]  # torch.compile's wrapper
    own = [*names, *(name.rpartition(".")[0] for name in names)]
    return [
        Override(glob, recipe, glob.rpartition(".")[2] != "*" and any(fnmatch.fnmatchcase(name, glob) for name in own))
        for glob, recipe in overrides.items()
        if any(covers(glob, name) for name in names)
    ]
