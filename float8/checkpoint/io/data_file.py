"""Reads tensors from a file that is open only meanwhile, so any number may be in use, and a save may replace it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from float8.metadata import CheckpointError


class DataFile:
    """Stands for the contents that `path` has now. Once they are others, a read is an error."""

    def __init__(self, path: Path) -> None:
        self.path, self._status = path, path.stat()
        self.size = self._status.st_size
        self._mapping: Any = None
        self._lent: set[int] = set()  # the offsets of tensors that are views of the mapping
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self.path.open("rb") as stream:
            try:
                yield stream
            finally:  # a change also explains any other error
                now, then = os.fstat(stream.fileno()), self._status
                if any(getattr(now, name) != getattr(then, name) for name in ("st_ino", "st_size", "st_mtime_ns")):
                    raise CheckpointError("it was replaced while it was being read; load it again", self.path)

    def check_unchanged(self) -> None:
        with self.open():
            pass

    def map(self) -> None:
        """Lets the file back the tensors until they are written to, so they change if it is overwritten."""
        self._mapping = torch.UntypedStorage.from_file(str(self.path), False, self.size)

    def read(self, start: int, count: int, dtype: torch.dtype) -> Tensor:
        """Returns a flat CPU tensor that shares memory with no other."""
        if not count:
            return torch.empty(0, dtype=dtype, device="cpu")
        with self._lock:
            is_first = start not in self._lent
            self._lent.add(start)
        with self.open() as stream:
            if self._mapping is not None and is_first and start % dtype.itemsize == 0:
                part = self._mapping[start : start + count * dtype.itemsize]
                return torch.empty(0, dtype=dtype, device="cpu").set_(part)
            data = bytearray(count * dtype.itemsize)  # torch's aligned blocks fragment the heap over many reads
            stream.seek(start)
            if stream.readinto(data) != len(data):  # type: ignore[attr-defined]
                raise CheckpointError("the file is truncated", self.path)
        return torch.frombuffer(data, dtype=dtype)
