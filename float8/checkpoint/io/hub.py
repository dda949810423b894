"""Downloads by a name on the Hugging Face hub: `owner/model`, perhaps followed by a folder or a file in it."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from float8.checkpoint.io.file_names import (
    ENTRY_POINTS,
    INDEX,
    PICKLE_SUFFIXES,
    SHARD,
    companions,
    indices_of,
    is_index,
    pipeline_indices,
    read_weight_map,
    with_variant,
)

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<inside>(/\w[\w.-]*)*)", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", *PICKLE_SUFFIXES)
# These are downloaded with the weights. A save copies only those that side_files.py knows to be the model's.
_SIDE_FILES = (
    *("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "*.py", "*.md"),
    *("tokenizer.model.*", "bpe.codes", "prophetnet.tokenizer", "spk_dict.pt", "*LICEN[CS]E*", "NOTICE*"),
    *("additional_chat_templates/*", "[0-9]_*/*"),  # The last are the modules of sentence-transformers.
)
_MISTRALS_OWN = ("consolidated.safetensors", f"consolidated.safetensors{INDEX}")


class HubOptions(NamedTuple):
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike | None = None
    local_files_only: bool = False
    subfolder: str | None = None
    variant: str | None = None

    @property
    def for_downloads(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("revision", "token", "cache_dir", "local_files_only")}


class PipelineOnHub(FileNotFoundError):
    """The name is that of a whole diffusers pipeline."""


def snapshot(repository: str, patterns: Iterable[str], options: HubOptions) -> Path:
    """Fetches the repository's files that match, and returns their folder in the cache."""
    try:
        import huggingface_hub.constants
    except ImportError:
        message = f"{repository} does not exist. To fetch it from the hub, run: pip install 'float8[hub]'"
        raise FileNotFoundError(message) from None

    arguments = options._replace(local_files_only=_is_offline(options)).for_downloads
    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns), **arguments))
    except (OSError, ValueError) as error:
        # Offline, the cache holds only what was needed before. That may well be enough.
        if partial := getattr(error, "snapshot_path", ""):
            return Path(partial)
        reason = " ".join(str(error).split())
        raise FileNotFoundError(f"{repository} is not a path, and the hub did not supply it: {reason}") from None


def _is_offline(options: HubOptions) -> bool:
    from huggingface_hub import constants

    return options.local_files_only or constants.HF_HUB_OFFLINE


def download_pipeline(name: str, options: HubOptions) -> Path:
    if not (snapshot(name, ["model_index.json"], options) / "model_index.json").exists():
        return snapshot(name, ["*.json", "*/*"], options)  # diffusers has no download for a modular pipeline.
    import diffusers

    return Path(diffusers.DiffusionPipeline.download(name, variant=options.variant, **options.for_downloads))


def download(name: str | os.PathLike, options: HubOptions) -> Path:
    """Fetches one set of weights, and the files that go with them."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    owner, _, model = match["repository"].partition("/") if match else ("", "", "")
    if not match or Path(owner).exists() or model.endswith(_FILE_SUFFIXES):
        raise FileNotFoundError(f"{Path(name, options.subfolder) if options.subfolder else name} does not exist")
    inside = PurePosixPath(options.subfolder or "", match["inside"].lstrip("/"))
    is_file = inside.suffix in _FILE_SUFFIXES
    subfolder = inside.parent if is_file else inside

    def fetch(*patterns: str) -> Path:
        """Asks for the side files each time too, since a branch may move between two requests."""
        allowed = (str(subfolder / pattern) for pattern in (*_SIDE_FILES, *patterns))
        return snapshot(match["repository"], allowed, options) / subfolder

    folder = fetch()
    names = (
        [inside.name] if is_file else [with_variant(each, options.variant) for each in (*ENTRY_POINTS, *_MISTRALS_OWN)]
    )
    if shard := SHARD.fullmatch(inside.name):
        names = indices_of(shard)
    # What is there already comes first among safetensors, which spares a request.
    for each in sorted(names, key=lambda each: (each in _MISTRALS_OWN, ".bin" in each, not (folder / each).exists())):
        if not is_index(each):
            folder = fetch(each, *map(str, companions(Path(each))))
        elif (folder / each).exists():
            shards = {file.relative_to(folder).as_posix() for file in read_weight_map(folder / each).values()}
            folder = fetch(*map(glob.escape, shards))
        if (folder / each).exists():
            return folder / each
    if not inside.name and pipeline_indices(folder):
        raise PipelineOnHub(f"{name} is a pipeline; add one of its folders to its name, as in {name}/transformer")
    where = "in the cache" if _is_offline(options) else "on the hub"
    raise FileNotFoundError(f"{name} has no {names[0]} {where}; add the path of a folder or file in it to its name")


def cached_folder(name: str, commit: str | None) -> Path | None:
    """Finds a model that transformers loaded in the default cache, without asking the hub."""
    from huggingface_hub import constants, try_to_load_from_cache

    with contextlib.suppress(ValueError):  # it is no name on the hub
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=commit), str):
            return Path(config).parent
    # It was loaded at some revision. If the cache has only one, it is that.
    snapshots = list(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*"))
    return snapshots[0] if len(snapshots) == 1 and commit is None else None
