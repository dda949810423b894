"""The `config` that `from_pretrained` takes for a file that has none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from float8._compat._diffusers import single_file
from float8.checkpoint.io.hub import HubOptions
from float8.integrations.diffusers_models import is_diffusers_class
from float8.metadata import read_json


def given_config(config: Any, model_class: Any, hub: HubOptions) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "to_dict"):  # transformers'
        return config.to_dict()
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config is a dict, a JSON file, a folder or a name on the hub, not a {type(config).__name__}")
    if (path := Path(config).expanduser()).is_file():
        return read_json(path)

    in_pipeline = single_file(model_class).subfolder if is_diffusers_class(model_class) else None
    names = ["config.json"] if in_pipeline is None else [f"{in_pipeline}/config.json", "config.json"]
    if not path.exists() and isinstance(config, str) and len(path.parts) > 1 and not Path(path.parts[0]).exists():
        path = _download(path, names, hub)
    for name in names:
        if (path / name).is_file():
            return read_json(path / name)
    raise FileNotFoundError(f"{config} has no {' or '.join(names)}; name the folder of the model itself")


def _download(name: Path, files: list[str], hub: HubOptions) -> Path:
    """The revision is the checkpoint's, and means nothing to another repository."""
    import huggingface_hub

    repository, inside = "/".join(name.parts[:2]), Path(*name.parts[2:])
    patterns, options = [(inside / file).as_posix() for file in files], hub._replace(revision=None).for_downloads
    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns, **options), inside)
    except (OSError, ValueError) as error:
        if snapshot := getattr(error, "snapshot_path", ""):  # offline, the cache may hold enough
            return Path(snapshot, inside)
        reason = " ".join(str(error).split())
        raise FileNotFoundError(f"the config {name} is not a path, and the hub did not supply it: {reason}") from None
