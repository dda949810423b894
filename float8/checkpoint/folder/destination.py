"""Decides about the side files that a save finds in its folder: the user's stay, and another model's go.

To tell them apart, config.json records a hash of each file that came with the model.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple

from float8.checkpoint.folder.config import config_in, setting
from float8.checkpoint.folder.side_files import (
    CARD_OR_LICENCE,
    PROCESSOR,
    TOKENIZER,
    contents_to_save,
    read_side_files,
    side_files_in,
)
from float8.checkpoint.io.file_names import COMMITTED, GENERATION_CONFIG, has_weights
from float8.checkpoint.lazy_tensors import Checkpoint
from float8.metadata import some

RECORD = "_float8_side_files"

Hashes = dict[str, str]  # by the file's relative path


class SideFiles(NamedTuple):
    new: dict[str, bytes]
    obsolete: list[str]
    record: Hashes


def plan_side_files(checkpoint: Checkpoint, folder: Path, is_in_memory: bool) -> SideFiles:
    """Says which side files are written and which are removed, or raises if that cannot be known.

    A model that `is_in_memory` may have a tokenizer that only its user can save, as when tokens were added.
    """
    old_config = config_in(folder)
    recorded: Hashes = old_config[RECORD] if isinstance(old_config.get(RECORD), dict) else {}
    source, config = checkpoint.folder, checkpoint.config
    if config is None or (source is not None and _is_in_place(source, folder)):
        return SideFiles({}, [], recorded)

    new = read_side_files(source, side_files_in(source, config)) if source else {}
    if is_in_memory:
        new.pop(GENERATION_CONFIG, None)  # the model has its own, which may have been changed
    incoming = {name: _hash(contents) for name, contents in new.items()}
    present = {*side_files_in(folder, old_config), *(name for name in new if (folder / name).is_file())}
    own = {name: _hash(contents_to_save(folder / name)) for name in present}
    replaces_weights = has_weights(folder)

    def stays(own: Hashes, incoming: Hashes, recorded: Hashes) -> bool | None:
        """Tells whether the folder's tokenizer or processor is this model's. It returns None if that is unknown."""
        if own in (recorded, incoming):  # they are only copies
            return False if source else None
        # A model that brings no tokenizer has only its config to show that it was saved here before.
        signs = ("model_type",) if incoming else ("model_type", "vocab_size", "hidden_size")
        is_other_model = replaces_weights and any(setting(old_config, key) != setting(config, key) for key in signs)
        if incoming == recorded and not is_other_model:
            return True
        if not replaces_weights:  # they were saved for the weights that are now coming
            return True if is_in_memory or not incoming else None
        return False if incoming and not is_in_memory else None

    # Copies that an earlier save made go with its weights. So does any other part of the model that gets a successor.
    obsolete = {name for name in own if own[name] == recorded.get(name)}
    if replaces_weights:
        obsolete |= {name for name in own if name in new and not CARD_OR_LICENCE.fullmatch(name)}
        obsolete |= own.keys() & {GENERATION_CONFIG}
    for kind in (TOKENIZER, PROCESSOR):  # the files of each belong together
        own_files, *others = (
            {k: v for k, v in each.items() if kind.fullmatch(k)} for each in (own, incoming, recorded)
        )
        if not own_files:
            continue
        verdict = stays(own_files, *others)
        if verdict is None:
            raise ValueError(
                f"{folder} holds {some(sorted(own_files))}, which may be another model's. "
                "Save to another folder, or move those files away first"
            )
        if not verdict:
            obsolete |= own_files.keys()
        else:
            obsolete -= own_files.keys()
            new = {name: contents for name, contents in new.items() if not kind.fullmatch(name)}

    kept = own.keys() - obsolete
    record = {name: value for name, value in incoming.items() if name != GENERATION_CONFIG}
    differing = [name for name in new if name in kept and own[name] != incoming[name]]
    if clashes := [name for name in differing if not CARD_OR_LICENCE.fullmatch(name)]:
        raise ValueError(f"{folder} holds {some(clashes)}, and this model came with others; save to another folder")
    return SideFiles({name: new[name] for name in new if name not in kept}, sorted(obsolete), record)


def _is_in_place(source: Path, folder: Path) -> bool:
    return (source.parent if source.name == COMMITTED else source).samefile(folder)


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]
