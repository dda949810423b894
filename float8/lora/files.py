"""Reads LoRA files as PEFT, diffusers and kohya's trainers write them."""

import collections
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from float8.model.metadata import blame, expect, parse_json, read_json
from float8.recipe import FORMATS
from float8.reference import Adapter

Source = str | os.PathLike | Mapping[str, Tensor]

_FILE_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
_KEY = re.compile(r"(?P<target>.+?)\.(?:(?P<part>lora_A|lora_B|lora[._]down|lora[._]up)(?:\.[^.]+)?\.weight|alpha)")
_PARTS = {"lora_A": "down", "lora_down": "down", "lora.down": "down", "lora_B": "up", "lora_up": "up", "lora.up": "up"}
# PEFT options under which lora_B @ lora_A is not the whole update of the original weight.
_UNMERGEABLE_OPTIONS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")


class Lora:
    """One file's adapters, under the names that it gives their layers, with alpha / rank as their strengths."""

    def __init__(self, source: Source) -> None:
        self._configs: dict[str, dict[str, Any]] = {}
        if isinstance(source, Mapping):
            self.name, tensors = "the LoRA", dict(source)
        else:
            path = _find_file(Path(source))
            self.name, (tensors, self._configs) = str(path), _read_file(path)
        for option in _UNMERGEABLE_OPTIONS:
            if any(config.get(option) for config in self._configs.values()):
                raise ValueError(f"{self.name} was trained with {option}, so it cannot be merged as up @ down")

        self.keys: dict[str, list[str]] = collections.defaultdict(list)  # by layer
        self.other_keys: list[str] = []
        layers: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for key, tensor in tensors.items():
            if not (match := _KEY.fullmatch(key)):
                self.other_keys.append(key)
                continue
            target, part = match["target"], _PARTS.get(match["part"], "alpha")
            if part in layers[target]:
                raise ValueError(f"{self.name} holds more than one adapter for {target}")
            layers[target][part] = tensor.float() if tensor.dtype in FORMATS else tensor.detach()
            self.keys[target].append(key)
        if not tensors:
            raise ValueError(f"{self.name} holds no tensors")
        self.adapters = {target: self._adapter(target, parts) for target, parts in layers.items()}

    def _adapter(self, target: str, parts: dict[str, Tensor]) -> Adapter:
        if missing := [part for part in ("up", "down") if part not in parts or parts[part].ndim < 2]:
            raise ValueError(f"{self.name} has no {' or '.join(missing)} matrix for {target}")
        if not all(torch.isfinite(tensor).all() for tensor in parts.values()):
            raise ValueError(f"{self.name} holds NaN or inf for {target}")
        rank = max(len(parts["down"]), 1)
        if "alpha" in parts:
            if parts["alpha"].numel() != 1:
                raise ValueError(f"{self.name} has an alpha for {target} that is not one number")
            return parts["up"], parts["down"], parts["alpha"].item() / rank
        config = next((config for prefix, config in self._configs.items() if target.startswith(prefix)), {})
        return parts["up"], parts["down"], self._configured_strength(config, target, rank)

    def _configured_strength(self, config: dict[str, Any], target: str, rank: int) -> float:
        patterns = config.get("alpha_pattern") or {}
        matches = (alpha for pattern, alpha in patterns.items() if _names_layer(pattern, target))
        alpha = next(matches, config.get("lora_alpha", rank))
        if isinstance(alpha, bool) or not isinstance(alpha, int | float):
            raise ValueError(f"the configuration of {self.name} gives {target} the alpha {alpha!r}, not a number")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _names_layer(pattern: str, target: str) -> bool:
    """PEFT matches a pattern against the end of a layer's name, or with ^ against all of it."""
    names = (target.removeprefix("base_model.model."), target.partition(".")[2])
    return any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names)


def _find_file(path: Path) -> Path:
    candidates = [path / name for name in _FILE_NAMES] if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"there is no LoRA at {' or '.join(map(str, candidates))}")


def _read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
    """The tensors, and PEFT's options by the prefix of the keys that they are for."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            embedded = (file.metadata() or {}).get("lora_adapter_metadata")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None

    configs: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    if embedded is not None:  # diffusers: {"transformer.lora_alpha": 8, ...}
        with blame(path, "lora_adapter_metadata"):
            options = expect(parse_json(embedded), dict, "it")
        for key, value in options.items():
            component, dot, option = key.rpartition(".")
            configs[component + dot][option] = value
    elif path.name == _FILE_NAMES[0]:
        beside = path.with_name("adapter_config.json")
        if not beside.is_file():
            raise FileNotFoundError(f"{beside} is missing, and only it holds the alpha of {path.name}")
        configs[""] = read_json(beside)
    return tensors, configs
