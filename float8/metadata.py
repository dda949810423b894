"""Checks the size and the types of metadata from a file, and makes errors that say where it is wrong."""

import contextlib
import json
import re
import reprlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

MAX_METADATA_BYTES = 64 * 2**20
MAX_NESTING = 64

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_REQUIRED: Any = object()


class CheckpointError(ValueError):
    """Reports a bad checkpoint. The message names the file, and the key if there is one."""

    def __init__(self, message: str, file: Path | str | None = None, key: str | None = None) -> None:
        super().__init__(": ".join(str(part) for part in dict.fromkeys((file, key, message)) if part))


@contextlib.contextmanager
def blame(file: Path | str, key: str | None = None) -> Iterator[None]:
    """Gives a ValueError the place that it is about, unless it has one."""
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(str(error), file, key) from None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def mismatch(lacking: list[str], extra: list[str], kind_of_extra: str = "") -> str:
    """Says how a checkpoint's keys differ from a model's. The text is empty if they do not."""
    problems = [f"it lacks {some(lacking)}"] if lacking else []
    if extra:
        problems.append(f"the model has no place for {kind_of_extra}{some(extra)}")
    return "; ".join(problems)


def check_size(size: int) -> None:
    if size > MAX_METADATA_BYTES:
        raise ValueError(f"its metadata takes {size} bytes, and the limit is {MAX_METADATA_BYTES // 2**20} MiB")


def refuse_lfs_pointer(start: bytes) -> None:
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer, not the file itself; run `git lfs pull`")


def parse_json(text: str | bytes) -> Any:
    check_size(len(text))
    too_deep = ValueError(f"its JSON is nested more than {MAX_NESTING} levels deep")
    try:
        value = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [item for container in containers for item in container]
    raise too_deep


def read_json(path: Path) -> dict[str, Any]:
    with blame(path):
        check_size(path.stat().st_size)
        refuse_lfs_pointer(text := path.read_bytes())
        return expect(parse_json(text), dict, "the file")


def expect(value: Any, kind: Any, what: str) -> Any:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        wanted = getattr(kind, "__name__", kind)
        raise ValueError(f"{what} should be of type {wanted}, but is {reprlib.repr(value)}")
    if type(value) is int and abs(value) >= 2**63:
        raise ValueError(f"{what} is too large")
    return value


def get(mapping: Any, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
    """Returns a field, which must be of the given type. Null counts as absent."""
    value = expect(mapping, dict, f"what holds {key!r}").get(key)
    if value is not None:
        return expect(value, kind, repr(key))
    if default is _REQUIRED:
        raise ValueError(f"{key!r} is missing")
    return default


def refuse_unknown(fields: Any, known: Collection[str]) -> None:
    """Refuses the settings that are not `known`, unless they are switched off: null, false or empty."""
    for key, value in expect(fields, dict, "its settings").items():
        if key not in known and value is not False and value not in (None, "", [], {}):
            raise ValueError(
                f"it sets {key} to {reprlib.repr(value)}, which float8 does not follow, and which may change the "
                "result. If you know that it does not, remove that setting"
            )


def regex(pattern: str, what: str) -> re.Pattern:
    """Compiles a pattern from a file, unless it has the repetitions that make matching exponential."""
    if re.search(r"\)[*+{]", pattern) or any(len(re.findall("[*+{]", part)) > 5 for part in pattern.split("|")):
        raise ValueError(f"{what} repeats too much, and could take hours to match")
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{what} is not a valid pattern: {error}") from None


def sizes(value: Any, what: str, count: int | None = None, least: int = 1) -> Any:
    fits = isinstance(value, list | tuple) and count in (None, len(value))
    if not (fits and all(type(size) is int and least <= size < 2**62 for size in value)):
        raise ValueError(f"{what} should be {count or 'some'} integers from {least} up, but is {reprlib.repr(value)}")
    return tuple(value)
