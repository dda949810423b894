"""The disk cache of compiled kernels. Any number of processes may share it, and losing it only costs time."""

import contextlib
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size
_locks: dict[tuple[int, Path], threading.Lock] = {}  # by process too: a fork may copy one that is held
_unwritten: dict[Path, bytes] = {}


def cache_folder() -> Path:
    if chosen := os.environ.get("FLOAT8_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "float8"


def cached_binary(name: str, inputs: str, build: Callable[[], bytes]) -> bytes:
    """Returns what `build` returns, from disk where possible.

    `inputs` must hold everything that the result depends on.
    """
    key = hashlib.sha256(inputs.encode())
    path = cache_folder() / f"{name}-{key.hexdigest()[:32]}.bin"

    def seal(binary: bytes) -> bytes:
        return hashlib.sha256(key.digest() + binary).digest()

    with _locks.setdefault((os.getpid(), path), threading.Lock()):  # other threads wait, and then read it
        with contextlib.suppress(OSError):
            stored = _unwritten.get(path) or path.read_bytes()
            binary = stored[:-_DIGEST_SIZE]
            if stored[-_DIGEST_SIZE:] == seal(binary):
                return binary
        binary = build()
        try:
            _replace(path, binary + seal(binary))
        except OSError:  # a read-only or full disk
            _unwritten[path] = binary + seal(binary)
        return binary


def _replace(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        draft = Path(staging) / path.name
        draft.write_bytes(contents)
        draft.replace(path)
