"""Reads the text of a file from the command line: plain text, or a data set as JSON, JSON lines or CSV."""

import csv
import io
import reprlib
import unicodedata
from pathlib import Path
from typing import Any

from float8.metadata import blame, parse_json

# Where data sets keep a record's text. The first group whose fields the record has is read.
_TEXT_FIELDS = (
    ("text",),
    ("messages",),
    ("conversations",),
    ("content",),
    ("from", "value"),
    ("prompt", "completion"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
)


def read_text(file: str) -> str:
    """Gives the same text however an editor has stored its line ends, its start and its accents."""
    path = Path(file).expanduser()
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{file} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    with blame(file):
        text = _without_markup(text, path.suffix.lower()).replace("\r\n", "\n")
        text.encode()  # JSON can spell half of a character, which no tokenizer takes
    if not text.strip():
        raise ValueError(f"{file} has no text")
    return unicodedata.normalize("NFC", "\n".join(line.rstrip() for line in text.strip().split("\n")))


def _without_markup(text: str, suffix: str) -> str:
    if suffix in (".csv", ".tsv"):
        csv.field_size_limit(max(len(text), csv.field_size_limit()))  # One field may hold a whole book.
        # A header of one column shows no delimiter, so the suffix's own comes first.
        delimiter = max(",;\t" if suffix == ".csv" else "\t", key=text.partition("\n")[0].count)
        try:
            rows = csv.DictReader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or ()]
            return _text_of(list(rows))
        except csv.Error as error:
            raise ValueError(f"not valid CSV: {error}") from None
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _text_of(_json_records(text))
    try:  # a data set under another name
        return _text_of(_json_records(text)) if text.lstrip().startswith(("{", "[")) else text
    except ValueError:
        return text


def _json_records(text: str) -> list[Any]:
    """Takes one value on each line, or one value that is spread over many."""
    records: list[Any] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records.append(parse_json(line))
        except ValueError as error:
            if records:
                raise ValueError(f"line {number}: {error}") from None
            return [parse_json(text)]
    return records


def _text_of(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text_of, value)))
    for fields in _TEXT_FIELDS:
        if isinstance(value, dict) and all(field in value for field in fields):
            return _text_of([value[field] for field in fields if field != "from"])  # which names the speaker
    found = list(value) if isinstance(value, dict) else value
    raise ValueError(f'a record has no "text" or "messages" field, only {reprlib.repr(found)}')
