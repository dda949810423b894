"""A data set gives its texts, and not its braces, quotes and escapes."""

import json

import pytest

from float8.cli.text_files import read_text

FIRST, SECOND = 'Un "café",\nmerci', "日本\u2028語"


def lines(*records, **options):
    return "\n".join(json.dumps(record, **options) for record in records)


TEXTS = [{"id": 1, "text": FIRST}, {"text": SECOND}]
FILES = {
    "a.jsonl": lines(*TEXTS),
    "windows.JSONL": "\ufeff" + lines(*TEXTS, ensure_ascii=False).replace("\n", "\r\n\r\n") + "\r\n",
    "misnamed.txt": lines(*TEXTS),
    "array.json": json.dumps(TEXTS, indent=2),
    "strings.json": json.dumps([FIRST, SECOND]),
    "chat.jsonl": lines({"messages": [{"role": "user", "content": FIRST}, {"content": [{"text": SECOND}]}]}),
    "sharegpt.jsonl": lines({"conversations": [{"from": "human", "value": each} for each in (FIRST, SECOND)]}),
    "alpaca.json": lines([{"instruction": FIRST, "input": "", "output": SECOND}]),
    "a.csv": 'id,text\r\n1,"{}"\r\n2,{}\r\n'.format(FIRST.replace('"', '""'), SECOND),
}


@pytest.mark.parametrize("name", FILES)
def test_data_sets(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_text(tmp_path / name) == f"{FIRST}\n{SECOND}"


def test_a_long_document_in_one_field(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "word" * 50_000)
    assert read_text(tmp_path / "a.csv") == "word" * 50_000


@pytest.mark.parametrize("text", ["[1] A footnote.", '{"code": 1}', '"Quoted"'])
def test_text_that_only_looks_like_one(text, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lines({"body": "a"}), r"no \"text\" .* only \['body'\]"),
        (lines({"text": 3}), "only 3"),
        (lines(*TEXTS) + "\n{", "line 3: not valid JSON"),
        (lines({"text": ""}), "has no text"),
        (lines({"text": "\ud800"}), "surrogates"),
    ],
)
def test_refusals(text, cause, tmp_path):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(ValueError, match=rf"a\.jsonl.*{cause}"):
        read_text(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    "table", ['ID, Text \n1, "a, b"\n', "id;text\n1;a, b\n", "id\ttext\n1\ta, b\n", 'text\n"a, b"']
)
def test_a_spreadsheets_csv(table, tmp_path):
    (file := tmp_path / "data.csv").write_text(table)
    assert read_text(str(file)) == "a, b"
