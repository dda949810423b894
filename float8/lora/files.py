"""Reads LoRA files as PEFT, diffusers, kohya's trainers, LyCORIS, ai-toolkit and XLabs write them."""

import collections
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from float8.lora.headers import options_in_header
from float8.lora.options import Options
from float8.metadata import blame, expect, parse_json, read_json, refuse_lfs_pointer
from float8.recipe import FORMATS

Source = str | os.PathLike | Mapping[str, Tensor]

_FILE_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
_PEFT_PREFIX = "base_model.model."
_ADAPTER = r"(\.[^.]+)?"  # the name that PEFT has for it in memory
# What may follow a layer's name, by the name that it has here. LyCORIS's own stay as they are.
_ENDINGS = {
    "down": rf"(lora_A|lora[._]down|lora_linear_layer\.down){_ADAPTER}\.weight",
    "up": rf"(lora_B|lora[._]up|lora_linear_layer\.up){_ADAPTER}\.weight",
    "mid": r"lora_mid\.weight",
    "up_bias": rf"lora_B{_ADAPTER}\.bias",
    "magnitude": rf"magnitude|lora_magnitude_vector{_ADAPTER}(\.weight)?",
}
_XLABS_KEY = re.compile(r"(?P<layer>.+_lora[12]?)\.(?P<part>up|down)\.weight")
_LYCORIS_KEY = re.compile(r"(?P<layer>.+)\.(?P<part>alpha|dora_scale|diff(_[bm])?|(lokr|hada)_(w[12](_[ab])?|t[12]))")


class Lora:
    """Holds one file's tensors, by the name that it gives their layer and by their part in its adapter."""

    def __init__(self, source: Source) -> None:
        configs: dict[str, dict[str, Any]] = {}
        if isinstance(source, Mapping):
            self.name, tensors = "the LoRA", dict(source)
        elif isinstance(source, str | os.PathLike):
            path = _find_file(Path(source).expanduser())
            self.name, (tensors, configs) = str(path), _read_file(path)
        else:
            raise TypeError(f"a LoRA is a file, a folder or a dict of tensors, not a {type(source).__name__}")
        if not tensors:
            raise ValueError(f"{self.name} holds no tensors")
        with blame(self.name):
            self._options = {prefix: Options(config) for prefix, config in configs.items()}

        self.layers: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        self.keys: dict[str, dict[str, str]] = collections.defaultdict(dict)  # of the same tensors
        self.other_keys: list[str] = []
        for key, tensor in tensors.items():
            if not isinstance(key, str) or not isinstance(tensor, Tensor):
                raise TypeError(f"{self.name} must map names to tensors, not {key!r} to a {type(tensor).__name__}")
            if not (found := _layer_and_part(key)):
                self.other_keys.append(key)
                continue
            layer, part = found
            if part in self.layers[layer]:
                raise ValueError(f"{self.name} holds more than one adapter for {layer}")
            self.layers[layer][part] = tensor.cpu().float() if tensor.dtype in FORMATS else tensor.detach()
            self.keys[layer][part] = key

    def options_of(self, layer: str) -> Options:
        return next((each for prefix, each in self._options.items() if layer.startswith(prefix)), Options({}))


def _layer_and_part(key: str) -> tuple[str, str] | None:
    for part, ending in _ENDINGS.items():
        if match := re.fullmatch(rf"(?P<layer>.+?)\.({ending})", key):
            return match["layer"], part
    if not (match := _LYCORIS_KEY.fullmatch(key) or _XLABS_KEY.fullmatch(key)):
        return None
    if match["part"] == "diff_m":  # Wan's table of modulations
        return f"{match['layer']}.modulation", "diff"
    return match["layer"], match["part"]


def _find_file(path: Path) -> Path:
    candidates = [path / name for name in _FILE_NAMES] if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"there is no LoRA at {' or '.join(map(str, candidates))}")


def _read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
    """Returns the tensors, and PEFT's options by the prefix of the keys that they are for."""
    with blame(path), path.open("rb") as stream:
        refuse_lfs_pointer(stream.read(64))
    try:
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None

    configs: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    beside = path.with_name("adapter_config.json")
    if (embedded := header.get("lora_adapter_metadata")) is not None:  # diffusers: {"transformer.lora_alpha": 8, ...}
        with blame(path, "lora_adapter_metadata"):
            options = expect(parse_json(embedded), dict, "it")
        for key, value in options.items():
            component, dot, option = key.rpartition(".")
            configs[component + dot][option] = value
    elif path.name == _FILE_NAMES[0]:
        if not beside.is_file():
            raise FileNotFoundError(f"{beside} is missing, and only it holds the alpha of {path.name}")
        configs[""] = read_json(beside)
    elif beside.is_file() and any(key.startswith(_PEFT_PREFIX) for key in tensors):  # PEFT's file, renamed
        configs[""] = read_json(beside)
        _check_belongs(path, tensors, configs[""])
    else:
        with blame(path):
            configs[""] = options_in_header(header, tensors)
    return tensors, configs


def _check_belongs(path: Path, tensors: dict[str, Tensor], config: dict[str, Any]) -> None:
    with blame(path):
        options = Options(config)
        for key, tensor in tensors.items():
            layer, part = _layer_and_part(key) or ("", "")
            is_plain = part == "down" and tensor.ndim > 1 and not options.target_parameters
            if is_plain and (rank := options.rank_of(layer)) not in (None, len(tensor)):
                raise ValueError(
                    f"{layer} has rank {len(tensor)}, but the adapter_config.json beside it says {rank}. "
                    "Put the file in a folder with its own config"
                )
