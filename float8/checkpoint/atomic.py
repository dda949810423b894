"""Saves that either happen whole or change nothing.

Files are written to a hidden folder beside their destination, and renamed into place. A checkpoint of several files
cannot be renamed at once, so its hidden folder is first renamed to COMMITTED. From then on it is the checkpoint:
readers look there, until all of its files have been linked into place.
"""

import contextlib
import enum
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

COMMITTED = ".float8-committed"
_PARTIAL = ".float8-partial-"


class Role(enum.IntEnum):
    """Old files go in falling order and new ones come in rising order, so that no program opens a mixture."""

    UNRELATED = 0  # may outlive the checkpoint
    PART = 1
    ENTRY_POINT = 2  # through which readers find the checkpoint


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=folder) as scratch:
            yield Path(scratch)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


@contextlib.contextmanager
def new_file(path: Path, role: Callable[[str], Role]) -> Iterator[Path]:
    """Gives a path to write to, which then replaces `path`."""
    with _staging(path.parent) as scratch:
        yield (staged := scratch / path.name)
        _flush(staged)
        _publish(path.parent, role)  # or readers would prefer what a killed save left
        _replace(staged, path)
        _flush(path.parent)


@contextlib.contextmanager
def new_files(folder: Path, role: Callable[[str], Role]) -> Iterator[Path]:
    """Gives a folder to write to, whose files then move into `folder`."""
    with _staging(folder) as scratch:
        (staged := scratch / "new").mkdir()
        yield staged
        for path in (*staged.rglob("*"), staged):
            _flush(path)
        _publish(folder, role)  # that of an earlier save, if it was killed
        staged.rename(folder / COMMITTED)
        _flush(folder)
        _publish(folder, role)


def _publish(folder: Path, role: Callable[[str], Role]) -> None:
    if not (committed := folder / COMMITTED).exists():
        return
    new = sorted((path for path in committed.rglob("*") if path.is_file()), key=lambda path: role(path.name))
    old = sorted((path for path in folder.iterdir() if role(path.name)), key=lambda path: -role(path.name))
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
