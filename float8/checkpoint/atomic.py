"""Saves that either happen whole or change nothing.

Files are written to a hidden folder beside their destination, and renamed into place. A checkpoint of several files
cannot be renamed at once, so its hidden folder is first renamed to COMMITTED. The old entry point then goes first, and
the new one comes last. While the folder has none, readers look in COMMITTED.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from float8.checkpoint.file_names import COMMITTED, Role, holds_own_checkpoint, role_of

_PARTIAL = ".float8-partial-"


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    is_new = not folder.exists()
    (scratch := folder / f"{_PARTIAL}{uuid.uuid4().hex[:8]}").mkdir(parents=True)  # mkdtemp's is for its owner alone
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then replaces `path`."""
    with _staging(path.parent) as scratch:
        yield (staged := scratch / path.name)
        _flush(staged)
        _replace(staged, path)
        _flush(path.parent)


@contextlib.contextmanager
def new_files(folder: Path) -> Iterator[Path]:
    """Gives a folder to write to, whose files then replace the checkpoint in `folder`."""
    with _staging(folder) as scratch:
        (staged := scratch / "new").mkdir()
        yield staged
        for path in (*staged.rglob("*"), staged):
            _flush(path)
        if (committed := folder / COMMITTED).exists():  # by a save that was killed
            if holds_own_checkpoint(folder):
                committed.rename(scratch / "superseded")
            else:
                _publish(folder)
        staged.rename(committed)
        _flush(folder)
        _publish(folder)


def _publish(folder: Path) -> None:
    committed = folder / COMMITTED
    new = sorted((path for path in committed.rglob("*") if path.is_file()), key=lambda path: role_of(path.name))
    old = [path for path in folder.iterdir() if role_of(path.name) != Role.UNRELATED]
    old.sort(key=lambda path: (role_of(path.name), path.name), reverse=True)  # an index before the file that hides it
    with _staging(folder) as scratch:
        for path in old:
            if len(new) > 1 or path.name != new[0].name:  # a lone file replaces its namesake in one step
                path.unlink()
        for path in new:
            target, link = folder / path.relative_to(committed), scratch / "link"
            link.unlink(missing_ok=True)
            try:
                os.link(path, link)
            except OSError:  # a file system without hard links
                shutil.copyfile(path, link)
                _flush(link)
            target.parent.mkdir(parents=True, exist_ok=True)
            _replace(link, target)
        _flush(folder)
        committed.rename(scratch / "done")


def _replace(source: Path, target: Path) -> None:
    if target.is_file():
        shutil.copymode(target, source)
    os.replace(source, target)


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
