"""Builds the model that a config.json describes, without weights. Code that came with a checkpoint is never run."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from float8.checkpoint.folder.config import without_quantization
from float8.metadata import CheckpointError


class NoModel(Exception):
    """The config's model cannot be built. The message tells the user why."""


def meta_model(fields: dict[str, Any] | None) -> nn.Module:
    if fields is None:
        raise NoModel("there is no config.json")
    library = "diffusers" if "_diffusers_version" in fields else "transformers"
    try:
        package = __import__(library)
    except ImportError:
        raise NoModel(f"{library} is not installed") from None
    name = fields.get("_class_name") if library == "diffusers" else fields.get("architectures")
    name = name[0] if isinstance(name, list) and name else name
    try:
        with torch.device("meta"):
            if library == "diffusers":
                return getattr(package, str(name)).from_config(without_quantization(fields))
            if name is None:
                return package.AutoModel.from_config(transformers_config(fields)[0], trust_remote_code=False)
            cls = getattr(package, str(name))
            return cls(transformers_config(fields, cls.config_class)[0])
    except Exception as error:  # noqa: BLE001  # constructors raise what they like, and the user is told
        cause = str(error).strip().partition("\n")[0]
        raise NoModel(f"{library} cannot build {name or 'the model'} ({cause})") from None


def transformers_config(fields: dict[str, Any], config_class: Any = None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the dense model's config, and the options that it did not take."""
    import transformers

    fields = without_quantization(fields)
    if config_class is not None and fields.get("model_type") not in transformers.CONFIG_MAPPING:
        fields["model_type"] = config_class.model_type  # by which transformers knows to rename keys and stack experts
    options |= {"return_unused_kwargs": True, "trust_remote_code": False}
    # Only from a file does transformers decode its spelling of inf, and pick a nested config. That file must be UTF-8.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields), encoding="utf-8")
        config, unused = (config_class or transformers.AutoConfig).from_pretrained(folder, **options)
    return config, {name: value for name, value in unused.items() if name not in ("trust_remote_code", "name_or_path")}


def named_class(library: Any, name: Any, folder: Any) -> Any:
    found = getattr(library, str(name), None)
    if not (isinstance(found, type) and hasattr(found, "from_pretrained")):
        raise CheckpointError(f"{library.__name__} has no model {name!r}; pass its class as model_class", folder)
    return found
