"""Finds what a plan needs compiled, without compiling, loading or proving anything. It needs no GPU."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

_needed: ContextVar[list[Any] | None] = ContextVar("needed", default=None)


def needed_by(plan: Callable[[], object]) -> list[Any]:
    """Returns the launches and CPU libraries that `plan` asks for.

    Each has a method `build`, which fills the disk cache.
    """
    needed: list[Any] = []
    token = _needed.set(needed)
    try:
        plan()
    finally:
        _needed.reset(token)
    return needed


def is_on() -> bool:
    return _needed.get() is not None


def note(need: Any) -> bool:
    """Notes what a dry run needs, and tells whether this is one."""
    if (needed := _needed.get()) is not None:
        needed.append(need)
    return needed is not None
