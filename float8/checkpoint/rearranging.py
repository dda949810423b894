"""Stacks, splits and renames a checkpoint's tensors, which stay unread until they are asked for."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.metadata import CheckpointError


class Step(NamedTuple):
    keys: list[str]
    function: Callable[[dict[str, Tensor]], dict[str, Tensor]]  # which also runs on the meta device


def rearranged(checkpoint: Checkpoint, steps: Iterable[Step], new_names: dict[str, str] | None = None) -> Checkpoint:
    """Puts each step's results in the place of its keys, and gives the other keys their `new_names`."""
    names = {key: (new_names or {}).get(key, key) for key in checkpoint.entries}
    results: list[tuple[str, Entry, str]] = []
    for step in steps:
        sources = {key: checkpoint.entries[key] for key in step.keys}
        results += [(name, entry, step.keys[0]) for name, entry in _LazyStep(step, sources).entries().items()]
        for key in step.keys:
            del names[key]
    entries: dict[str, Entry] = {}
    origins: dict[str, str] = {}
    for name, entry, key in (*((name, checkpoint.entries[key], key) for key, name in names.items()), *results):
        if name in entries:
            raise CheckpointError(f"it and {origins[name]} would both be {name}", entry.file, key)
        entries[name], origins[name] = entry, checkpoint.origins.get(key, key)
    ties = {names[alias]: names[key] for alias, key in checkpoint.ties.items() if alias in names and key in names}
    return dataclasses.replace(checkpoint, entries=entries, ties=ties, origins=origins)


class _LazyStep:
    """Runs when the first of its results is read, and holds the others until they are."""

    def __init__(self, step: Step, sources: dict[str, Entry]) -> None:
        self._function, self._sources = step.function, sources
        self._unread: dict[str, Entry] = {}
        self._lock = threading.Lock()

    def entries(self) -> dict[str, Entry]:
        try:
            described = self._run({key: entry.meta() for key, entry in self._sources.items()})
        except RuntimeError as error:
            key, entry = next(iter(self._sources.items()))
            raise CheckpointError(f"it does not fit the tensors that go with it: {error}", entry.file, key) from None
        return {name: dataclasses.replace(e, read=functools.partial(self._read, name)) for name, e in described.items()}

    def _run(self, tensors: dict[str, Tensor]) -> dict[str, Entry]:
        file = next(iter(self._sources.values())).file
        return {name: Entry.of(tensor, file) for name, tensor in self._function(tensors).items()}

    def _read(self, name: str) -> Tensor:
        with self._lock:
            if name not in self._unread:
                self._unread = self._run({key: entry.read() for key, entry in self._sources.items()})
            return self._unread.pop(name).read()
