"""Makes the config.json of a save, from which other libraries learn to read the weights or to refuse them."""

import re
import statistics
from pathlib import Path

from float8.checkpoint.folder.config import QUANTIZATION_KEYS, config_in, set_guard, without_quantization
from float8.checkpoint.formats.base import Writer
from float8.checkpoint.intended_readers import ANOTHER_READER
from float8.checkpoint.io.file_names import Role, has_weights, role_of
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.checkpoint.reading import open_checkpoint
from float8.metadata import dtype_name, read_json, some

# The files that transformers and diffusers read by the config.json beside them.
_READ_BY_CONFIG = re.compile(r"(?P<stem>(diffusion_pytorch_)?model)(?P<variant>\..+|-\d+-of-\d+)?\.safetensors")


def _describes_a_model(config: dict) -> bool:
    return not config.keys().isdisjoint(("model_type", "_class_name", "_diffusers_version", *QUANTIZATION_KEYS))


def stem_for(config: dict | None) -> str:
    """Returns the start of the names that this model's library gives its files of weights."""
    return "diffusion_pytorch_model" if "_diffusers_version" in (config or {}) else "model"


def config_of(checkpoint: Checkpoint, folder: Path) -> dict | None:
    """Returns the checkpoint's config, or else the folder's, which must not go on describing the old weights."""
    file = folder / "config.json"
    if checkpoint.config is None:
        return read_json(file) if file.is_file() else None
    if file.is_file() and not has_weights(folder):
        own = read_json(file)
        if not _describes_a_model(own) and own != checkpoint.config:
            raise ValueError(f"{file} is not a model's, and would be overwritten; choose another folder")
    return checkpoint.config


def config_beside(file: Path, writer: Writer, entries: dict[str, Entry], is_checked: bool) -> dict | None:
    """Returns a new config.json if libraries would read this file of weights by the old one, and that has to change."""
    config_file, name = file.with_name("config.json"), _READ_BY_CONFIG.fullmatch(file.name)
    old = config_in(file.parent) if name else {}
    if not name or not _describes_a_model(old) or name["stem"] != stem_for(old):
        return None
    if (new := config_for(old, writer, entries)) == old:
        return None
    if name["variant"]:
        if is_checked:
            raise ValueError(
                f"{config_file} does not describe {file.name}, so other libraries would misread it. "
                f"Save to a folder of its own. {ANOTHER_READER}"
            )
        return None
    others = [each.name for each in file.parent.iterdir() if role_of(each.name) == Role.ENTRY_POINT and each != file]
    if others:
        raise ValueError(f"{config_file} cannot describe both {file.name} and {some(others)}; save to a folder")
    return new


def check_neighbours(folder: Path, config: dict) -> None:
    """Refuses a config with which libraries would go wrong over other files in the folder."""
    if "model_type" in config and (adapter := folder / "adapter_config.json").is_file():
        raise ValueError(
            f"transformers would apply the adapter of {adapter} to this model, even if it has been merged. "
            f"Save to another folder, or save the adapter afterwards. {ANOTHER_READER}"
        )
    if config_in(folder).get("quantization_config") in (None, config.get("quantization_config")):
        return
    for file in folder.glob("*.*.safetensors"):
        if _READ_BY_CONFIG.fullmatch(file.name) and open_checkpoint(file).has_fp8:
            raise ValueError(f"config.json would no longer describe {file}. Save to another folder. {ANOTHER_READER}")


def config_for(config: dict, writer: Writer, entries: dict[str, Entry]) -> dict:
    """Returns the config, changed to say how the writer stores these entries."""
    config = without_quantization(config)
    dtypes = [dtype_name(entry.dtype) for entry in entries.values() if entry.recipe]
    if dtypes:
        config["quantization_config"] = writer.quantization_config(entries)
    guard = writer.guard(entries) if dtypes and "model_type" in config else None
    set_guard(config, guard)
    if dtypes and writer.needs_config:  # where nothing else records what the weights stand for
        config |= {key: statistics.mode(dtypes) for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
    return dict(sorted(config.items()))
