"""Makes a save either happen whole or change nothing.

Files are written to a hidden folder beside their destination, and renamed into place. A checkpoint of several files
cannot be renamed at once, so its hidden folder is first renamed to COMMITTED. The old entry point then goes first, and
the new one comes last. While the folder has none, readers look in COMMITTED. A pipeline is one such checkpoint, whose
entry point is its index.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from float8.checkpoint.io.file_names import COMMITTED, Role, holds_own_checkpoint, role_of

_LOCK = ".float8-lock"
_PARTIAL = ".float8-partial-"
# Inside COMMITTED, this has an empty namesake of each file that is to go, so that the next save can finish the job.
_OBSOLETE = ".obsolete"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits until no other save is writing to the folder, and finishes one that was killed."""
    if (folder.parent / COMMITTED / folder.name).is_dir():  # the folder is part of a pipeline that is being replaced
        with locked(folder.parent):
            pass
    with _lock(folder):
        if not holds_own_checkpoint(folder):
            _publish(folder)  # COMMITTED stays for now, since this save may be reading from it
        yield
        shutil.rmtree(folder / COMMITTED, ignore_errors=True)


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    import filelock  # it is slow to import, and only saves need it

    with _made_if_missing(folder), filelock.FileLock(folder / _LOCK):
        try:
            yield
        finally:
            # filelock checks that the file which it locks still exists, so it is safe to remove while it is held.
            with contextlib.suppress(OSError):  # Windows refuses, and there filelock removes it
                (folder / _LOCK).unlink()


@contextlib.contextmanager
def _made_if_missing(folder: Path) -> Iterator[None]:
    """Makes the folder, and removes it again if it is new and nothing was saved in it."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


@contextlib.contextmanager
def _scratch(folder: Path, name: str) -> Iterator[Path]:
    shutil.rmtree(scratch := folder / f"{_PARTIAL}{name}", ignore_errors=True)  # a killed save may have left it
    scratch.mkdir()  # mkdtemp's is for its owner alone
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then replaces `path`. That takes one step, so it needs no lock."""
    with _made_if_missing(path.parent), _scratch(path.parent, uuid.uuid4().hex[:8]) as scratch:
        yield (staged := scratch / path.name)
        _flush(staged)
        _replace(staged, path)
        _flush(path.parent)


@contextlib.contextmanager
def new_files(folder: Path, obsolete: Collection[str] = ()) -> Iterator[Path]:
    """Gives a folder to write to, whose files then replace the checkpoint in `folder`, which must be `locked`.

    Args:
        obsolete: the relative paths of other files that go with the old checkpoint. It is read when the block ends.
    """
    with _scratch(folder, "save") as scratch:
        (staged := scratch / "new").mkdir()
        yield staged
        for name in obsolete:
            (staged / _OBSOLETE / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / _OBSOLETE / name).touch()
        _changes(staged, folder)  # which may refuse
        for path in (*staged.rglob("*"), staged):
            _flush(path)
        if (committed := folder / COMMITTED).exists():  # by a save that was killed
            committed.rename(scratch / "superseded")
        staged.rename(committed)
        _flush(folder)
        _publish(folder)
        committed.rename(scratch / "done")


def _changes(staged: Path, folder: Path) -> tuple[list[Path], list[Path]]:
    """Lists the files that go from `folder` and those that come to it, as relative paths, in the order of change."""

    def files_in(root: Path) -> list[Path]:
        return [path.relative_to(root) for path in root.rglob("*") if path.is_file()]

    def order(path: Path) -> tuple:
        return role_of(path.name), -len(path.parts), path  # so an index goes before the file that hides it

    new = [path for path in files_in(staged) if path.parts[0] != _OBSOLETE]
    old = {path for path in files_in(staged / _OBSOLETE) if os.path.lexists(folder / path)}
    for subfolder in {path.parent for path in new}:
        weights = (path for path in (folder / subfolder).glob("*") if role_of(path.name) != Role.UNRELATED)
        old |= {path.relative_to(folder) for path in weights}
    for subfolder in {folder / parent for path in (*old, *new) for parent in path.parents[:-1]}:
        if subfolder.is_symlink():
            raise ValueError(
                f"{subfolder} is a link, and a save would overwrite {subfolder.resolve()}; remove the link"
            )
    if blocked := [folder / path for path in new if (folder / path).is_dir() or (folder / path.parent).is_file()]:
        raise ValueError(f"{blocked[0]} cannot be written, since something else has its name or its folder's")
    return sorted(old, key=order, reverse=True), sorted(new, key=order)


def _publish(folder: Path) -> None:
    committed = folder / COMMITTED
    old, new = _changes(committed, folder)
    subfolders = sorted({path.parent for path in new} - {Path()})
    with _scratch(folder, "links") as scratch, contextlib.ExitStack() as locks:
        for subfolder in subfolders:  # one of a pipeline's models may be getting saved by itself
            locks.enter_context(_lock(folder / subfolder))
        for path in old:
            if new != [path]:  # a lone file replaces its namesake in one step
                (folder / path).unlink(missing_ok=True)
        for path in new:
            (link := scratch / "link").unlink(missing_ok=True)
            try:
                os.link(committed / path, link)
            except OSError:  # a file system without hard links
                shutil.copyfile(committed / path, link)
                _flush(link)
            _replace(link, folder / path)
        for subfolder in {path.parent for path in old}.difference(subfolders, [Path()]):
            with contextlib.suppress(OSError):  # unless it is empty
                (folder / subfolder).rmdir()
        for subfolder in (*subfolders, Path()):
            _flush(folder / subfolder)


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
