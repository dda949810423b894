"""Reads the `config` that `from_pretrained` takes for a file that has none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from float8._compat._diffusers import is_diffusers_class, single_file
from float8.checkpoint.io.hub import HubOptions, snapshot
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
        repository, inside = "/".join(path.parts[:2]), Path(*path.parts[2:])
        patterns = [(inside / name).as_posix() for name in names]
        # The revision is the checkpoint's, and means nothing to another repository.
        path = snapshot(repository, patterns, hub._replace(revision=None)) / inside
    for name in names:
        if (path / name).is_file():
            return read_json(path / name)
    raise FileNotFoundError(f"{config} has no {' or '.join(names)}; name the folder of the model itself")
