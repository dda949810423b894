"""Checks and applies a LoRA's strength, which is one number, or a number for each glob on module names."""

import fnmatch
import math
import numbers
from collections.abc import Mapping

from torch import Tensor

from float8.model.overrides import covers

Strength = float | Mapping[str, float]


def checked_strength(strength: object) -> Strength:
    if isinstance(strength, Mapping) and strength and all(isinstance(glob, str) for glob in strength):
        return {glob: _checked_number(number) for glob, number in strength.items()}
    return _checked_number(strength)


def _checked_number(number: object) -> float:
    if not isinstance(number, numbers.Real | Tensor):
        raise TypeError(f"in (source, strength), the strength is a number or a dict of globs, not {repr(number)[:80]}")
    if not math.isfinite(number):
        raise ValueError(f"the strength {number} is not finite")
    return float(number)


class Strengths:
    """Gives each weight that one LoRA changes its strength, and notes which globs were of use."""

    def __init__(self, strength: Strength) -> None:
        self._by_glob = strength if isinstance(strength, Mapping) else {"*": strength}
        self._unused = [glob for glob in self._by_glob if glob != "*"]
        self._example = ""

    def of(self, weight_name: str) -> float | None:
        """Returns the strength of the first glob that covers the weight, or None if the LoRA is to leave it alone."""
        globs = [glob for glob in self._by_glob if covers(glob, weight_name)]
        self._unused, self._example = [glob for glob in self._unused if glob not in globs], weight_name
        return self._by_glob[globs[0]] if globs else None

    def names(self, component: str) -> bool:
        """Tells whether a glob begins with the component, and does not just cover everything."""
        starts = {glob.partition(".")[0] for glob in self._by_glob} - {"*"}
        return any(fnmatch.fnmatchcase(component, start) for start in starts)

    def refuse_unused_globs(self, lora_name: str) -> None:
        if self._unused:
            raise ValueError(
                f"{self._unused[0]!r} in the strength of {lora_name} matches no weight that it changes. "
                f"Names are whole, as in {self._example!r}; * stands for any text"
            )
