"""The files that travel with a checkpoint: its tokenizer, its code, its licence."""

import filecmp
import re
import shutil
import warnings
from pathlib import Path

from float8.checkpoint.file_names import ENTRY_POINTS, OTHER_CONFIGS, SIDE_FILES, SIDE_FOLDERS, is_index
from float8.model.metadata import some

# Those that libraries read with the weights, and that would be wrong beside another model's.
_PART_OF_THE_MODEL = re.compile(
    r"(generation|(pre)?processor|video_preprocessor|sentence_bert)_config\.json|config_sentence_transformers\.json"
    r"|(tokenizer(_config)?|vocab|special_tokens_map|added_tokens|normalizer|tekken|modules)\.json"
    r"|(vocab|merges)\.txt|chat_template\.\w+|.*\.(model|spm|tiktoken)"
    r"|(modeling|configuration|tokenization|(image_)?processing)_\w+\.py|.*/.*"
)


def copy_side_files(source: Path, staged: Path, destination: Path) -> None:
    """A file that the destination has is replaced only if it is part of a model whose weights are being replaced."""
    has_weights, kept = any((destination / name).exists() for name in ENTRY_POINTS), []
    for file in sorted({file for pattern in (*SIDE_FILES, *SIDE_FOLDERS) for file in source.glob(pattern)}):
        name = file.relative_to(source).as_posix()
        describes_old_weights = is_index(name) or name in OTHER_CONFIGS
        if not file.is_file() or describes_old_weights or file.name.startswith(".") or (staged / name).exists():
            continue
        is_part = _PART_OF_THE_MODEL.fullmatch(name)
        if not (destination / name).exists() or (is_part and has_weights):
            (staged / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, staged / name)
        elif is_part and not filecmp.cmp(file, destination / name, shallow=False):
            kept.append(name)
    if kept:
        warnings.warn(f"{destination} keeps its own {some(kept)}, though the model came with others", stacklevel=1)
