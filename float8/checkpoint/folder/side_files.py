"""Tells which files beside a checkpoint are its model's. People upload what is saved, so nothing else is copied."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from float8.checkpoint.io.file_names import PIPELINE_INDICES
from float8.metadata import parse_json

TOKENIZER = re.compile(
    # A processor keeps each of its further tokenizers in a folder.
    r"((qformer|protein|alignment|bpe|wp|decoder|question_encoder|generator)_tokenizer/)?("
    r"(tokenizer(_config|(\.\d+)+)?|special_tokens_map|added_tokens|normalizer|tekken|emoji|byte_maps)\.json"
    r"|((entity_|target_)?vocab|vocab-(src|tgt)|word_(shape|pronunciation))\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|(source|target)\.spm|[\w.-]+\.tiktoken"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|spm(_char)?|tiktoken)\.model(\.v\d\w*)?"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[\w-]+\.jinja"
    r")"
)
PROCESSOR = re.compile(r"(processor|preprocessor|video_preprocessor|audio_tokenizer)_config\.json")
_CONFIG = re.compile(
    r"(generation|scheduler|guider|mel|sentence_bert)_config\.json|(config_sentence_transformers|modules)\.json"
    r"|spk_dict\.pt"  # Qwen2.5-Omni does not load without its speakers.
)
CARD_OR_LICENCE = re.compile(
    r"readme\.md|(model[-_])?(licen[cs]e|notice|copying|use_policy)([-_.](model|code|weights|apache|mit))?(\.md|\.txt)?",
    re.IGNORECASE,
)
_KINDS = (TOKENIZER, PROCESSOR, _CONFIG, CARD_OR_LICENCE)
_SENTENCE_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")

_CLASS_IN_FOLDER = re.compile(r"(\w+)\.\w+")  # a class in another repository has that one's name in front
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:([\w.]+)\s+import|\s+import\s+(\([^)]*\)|.*))", re.MULTILINE)
_VOCABULARY_IN_CODE = re.compile(r"""["'](?:vocab|merges)_file["']\s*:\s*["'](\w[\w.-]*)["']""")
_CONTENT_HASH = re.compile(r"[0-9a-f]{30,}")  # how the hub's cache, git-annex and DVC name what they store
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def side_files_in(folder: Path, config: dict | None, modules: Iterable[str] = ()) -> list[str]:
    """Lists the model's files but its weights and config.json, as relative paths. `modules` names more of its code."""
    present = (
        path for pattern in ("*", "*_tokenizer/*", "additional_chat_templates/*") for path in folder.glob(pattern)
    )
    relative = (path.relative_to(folder).as_posix() for path in present)
    names = {name for name in relative if any(kind.fullmatch(name) for kind in _KINDS)}
    configs = [config, *(_json_in(folder / name) for name in names if name.endswith("_config.json"))]
    names |= _code_files(folder, [*modules, *(module for each in configs for module in _modules_named_by(each))])
    sentence_modules = _json_in(folder / "modules.json")
    for module in sentence_modules if isinstance(sentence_modules, list) else ():
        if isinstance(module, dict) and re.fullmatch(r"\w+", str(module.get("path", ""))):
            names |= {f"{module['path']}/{file}" for file in _SENTENCE_MODULE_FILES}
            names |= _code_files(folder, _CLASS_IN_FOLDER.findall(str(module.get("type")))[:1])
    return sorted(name for name in names if (folder / name).is_file())


def read_side_files(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Reads the files as they are to be saved. A card or licence that is a link to somewhere else is left out."""
    wanted = [name for name in names if not (CARD_OR_LICENCE.fullmatch(name) and _leads_elsewhere(folder / name))]
    return {name: contents_to_save(checked_source(folder, name)) for name in wanted}


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def checked_source(folder: Path, name: str) -> Path:
    """Returns the file's path, unless a stranger's folder may have linked it to some other file of the user's."""
    file = folder / name
    target = file.resolve()
    if not target.as_posix().endswith(f"/{name}") and not _CONTENT_HASH.search(target.name):
        raise ValueError(f"{file} is a link to {target}, which may not be the model's; put a copy in the link's place")
    return file


def _leads_elsewhere(file: Path) -> bool:
    return file.is_symlink() and not _CONTENT_HASH.search(file.resolve().name)


def contents_to_save(file: Path) -> bytes:
    is_config = file.name.endswith("config.json") or file.name in PIPELINE_INDICES
    if is_config and (cleaned := without_local_paths(fields := _json_in(file))) != fields:
        return json_bytes(cleaned)
    # transformers cannot read JSON that has a byte-order mark.
    return file.read_bytes().removeprefix(codecs.BOM_UTF8 if file.suffix == ".json" else b"")


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def without_local_paths(fields: Any, is_nested: bool = False) -> Any:
    """Removes the paths that libraries note in a config, which tell the user's name and folders."""

    def is_local_path(key: str, value: Any) -> bool:
        if not isinstance(value, str) or not value:
            return False
        if key in ("_name_or_path", "name_or_path"):  # some models choose a part's class by its name on the hub
            return not (is_nested and _HUB_NAME.fullmatch(value)) or Path(value).exists()
        is_absolute = PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()
        return is_absolute and key in ("tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file")

    if not isinstance(fields, dict):
        return fields
    return {key: without_local_paths(value, True) for key, value in fields.items() if not is_local_path(key, value)}


def _json_in(file: Path) -> Any:
    """Returns None if the file is missing or broken, which is for its own library to report."""
    try:
        return parse_json(file.read_bytes())
    except (OSError, ValueError):
        return None


def _modules_named_by(value: Any, names_classes: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _modules_named_by(item, names_classes or key in ("auto_map", "custom_pipelines"))
    elif isinstance(value, list):
        for item in value:
            yield from _modules_named_by(item, names_classes)
    elif names_classes and isinstance(value, str) and (match := _CLASS_IN_FOLDER.fullmatch(value)):
        yield match[1]


def _code_files(folder: Path, modules: Iterable[str]) -> set[str]:
    """Lists the modules' files, those that they import from the folder, and the vocabularies that they name."""
    found: set[str] = set()
    pending = [PurePosixPath(module) for module in modules if module.isidentifier()]
    while pending:
        module = pending.pop()
        for name in (f"{module}.py", f"{module}/__init__.py"):
            if name in found or not (folder / name).is_file():
                continue
            text = (folder / name).read_text("utf-8", errors="replace")
            found |= {name, *_VOCABULARY_IN_CODE.findall(text)}
            for dotted, listed in _RELATIVE_IMPORT.findall(text):
                imported = ["/".join(re.findall(r"\w+", dotted))] if dotted else re.findall(r"\w+", listed)
                pending += [PurePosixPath(name).parent / each for each in imported if each]
    return found
