"""Writes a checkpoint tensor by tensor, as one file or as a folder."""

import json
import os
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from float8.checkpoint import atomic, safetensors_file, sources
from float8.checkpoint.config import set_guard, without_quantization
from float8.checkpoint.formats import FAMILIES
from float8.checkpoint.formats.base import Writer
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.checkpoint.requantizing import fitted
from float8.model.metadata import dtype_name, read_json, some
from float8.recipe import FORMATS
from float8.tensor import Float8Tensor
from float8.tensor.wrapper import Wrapper

WRITERS = {each.name: each.writer for each in FAMILIES if each.writer}
_OTHER_CONFIGS = {each.config_file for each in FAMILIES}  # which would go on describing the old weights
MAX_SHARD_SIZE = 5 * 10**9

Progress = Callable[[int, int], None]  # takes the bytes written, and the bytes in all


def save(
    model_or_state_dict: nn.Module | Mapping[str, Tensor],
    path: str | os.PathLike,
    format: str = "native",
    *,
    requantize: bool = False,
    max_shard_size: int = MAX_SHARD_SIZE,
) -> None:
    """Saves a checkpoint. If that fails or is killed, what was at `path` stays whole.

    Args:
        path: one file if it ends in .safetensors. Otherwise a folder, which also gets the config and tokenizer files of
            a transformers or diffusers model.
        format: "native", "compressed-tensors", "fp8" or "comfy".
        requantize: lets weights that the format cannot hold be rounded again, or stored densely.
        max_shard_size: the most bytes of tensors in one file of a folder.
    """
    model = unwrap_compiled(model_or_state_dict)
    checkpoint = _in_memory(model.state_dict() if isinstance(model, nn.Module) else model)
    texts: dict[str, dict] = {}
    if isinstance(model, nn.Module):
        checkpoint.config, texts = _configs_of(model)
        if not (Path(path).expanduser() / "tokenizer_config.json").exists():  # the user's own may have new tokens
            checkpoint.folder = _origin_of(model)
    write_checkpoint(checkpoint, path, format, requantize, max_shard_size, texts=texts)


def unwrap_compiled(model: Any) -> Any:
    return model._modules.get("_orig_mod", model) if isinstance(model, nn.Module) else model


def _in_memory(state: Mapping[str, Tensor]) -> Checkpoint:
    if not isinstance(state, Mapping):
        raise TypeError(f"save takes a model or a state dict, not a {type(state).__name__}")
    checkpoint, first_names = Checkpoint("memory", {}), {}  # type: ignore[var-annotated]
    for name, tensor in state.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"only tensors with names can be saved, but {name!r} is a {type(tensor).__name__}")
        if isinstance(tensor, Wrapper) and not isinstance(tensor, Float8Tensor):
            tensor = tensor.dequantize()
        is_plain = type(tensor.detach()) is Tensor and tensor.layout == torch.strided
        if not is_plain and not isinstance(tensor, Float8Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__} with {tensor.layout}; make it a plain tensor first")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values to save")
        checkpoint.entries[name] = Entry.of(tensor, "the state dict")
        if tensor.numel() and (first := first_names.setdefault(_identity(tensor), name)) != name:
            checkpoint.ties[name] = first
    return checkpoint


def _identity(tensor: Tensor) -> tuple:
    if isinstance(tensor, Float8Tensor):
        return tensor._layout, *map(_identity, tensor._inner_tensors())
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _configs_of(model: Any) -> tuple[dict | None, dict[str, dict]]:
    """config.json, and other files by name."""
    config = getattr(model, "config", None)
    if hasattr(type(model), "to_json_string"):  # diffusers
        return json.loads(model.to_json_string()), {}
    if not hasattr(config, "to_json_string"):
        return None, {}
    fields = json.loads(config.to_json_string())  # type: ignore[union-attr]
    if hasattr(type(model), "save_pretrained"):
        classes = type(model).__mro__  # a user's subclass, or FSDP's, means nothing to transformers
        known = next((cls for cls in classes if cls.__module__.startswith("transformers.models.")), classes[0])
        fields |= {"architectures": [known.__name__], "dtype": dtype_name(model.dtype)}
    generation = getattr(model, "generation_config", None)
    return fields, {} if generation is None else {"generation_config.json": json.loads(generation.to_json_string())}


def _origin_of(model: Any) -> Path | None:
    """The folder that a transformers model was loaded from. The hub is not asked."""
    if not isinstance(name := getattr(model, "name_or_path", None), str) or not name:
        return None
    if (Path(name) / "config.json").is_file():
        return Path(name)
    try:
        cached = sys.modules["huggingface_hub"].try_to_load_from_cache(name, "config.json")
    except (KeyError, ValueError):
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def writer_for(format: str, checkpoint: Checkpoint) -> Writer:
    if format not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(map(repr, WRITERS))}, not {format!r}")
    return WRITERS[format](checkpoint)


def write_checkpoint(
    checkpoint: Checkpoint,
    path: str | os.PathLike,
    format: str = "native",
    requantize: bool = False,
    max_shard_size: int = MAX_SHARD_SIZE,
    progress: Progress = lambda done, total: None,
    texts: Mapping[str, dict] = {},
) -> int:
    """Holds one tensor at a time. Returns the bytes of tensors written. `texts` are more JSON files for a folder."""
    path, writer = Path(path).expanduser(), writer_for(format, checkpoint)
    is_file = _is_file(path, format, writer)
    if type(max_shard_size) is not int or max_shard_size < 1:
        raise ValueError(f"max_shard_size must be a positive number of bytes, not {max_shard_size!r}")
    ties = checkpoint.ties if writer.keeps_ties else {}
    entries = {
        name: fitted(name, entry, writer, format, requantize)
        for name, entry in checkpoint.entries.items()
        if name not in ties and not _is_tied_head(name, checkpoint, writer)
    }
    layouts = {name: writer.parts(name, entry.meta()) for name, entry in entries.items()}
    _check_keys(layouts, checkpoint.entries)
    sizes = {name: sum(part.nbytes for part in parts.values()) for name, parts in layouts.items()}
    done, total = 0, sum(sizes.values())

    def stream(names: list[str]) -> Iterator[tuple[str, Tensor]]:
        nonlocal done
        for name in names:
            yield from writer.parts(name, entries[name].read()).items()
            progress(done := done + sizes[name], total)

    def write_file(file: Path, names: list[str]) -> None:
        own = {name: entries[name] for name in names}
        metadata = {"format": "pt"} | writer.metadata(own, {alias: to for alias, to in ties.items() if to in own})
        layout = {key: part for name in names for key, part in layouts[name].items()}
        safetensors_file.write(file, layout, metadata, stream(names))

    if is_file:
        with atomic.new_file(path, _role) as staged:
            write_file(staged, list(entries))
        return total

    config = checkpoint.config
    if config is None and (path / "config.json").is_file():
        config = read_json(path / "config.json")  # it must not go on describing the old weights
    stem = _stem(path, config)
    shards = _shards(stem, sizes, max_shard_size if writer.can_shard else total)
    texts = dict(texts) | _config_for(config, writer, entries)
    if len(shards) > 1:
        weight_map = {key: file for file, names in shards.items() for name in names for key in layouts[name]}
        texts[f"{stem}.safetensors{sources.INDEX}"] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    with atomic.new_files(path, _role) as folder:
        for file, names in shards.items():
            write_file(folder / file, names)
        if checkpoint.folder is not None and checkpoint.config is not None:
            _carry_side_files(checkpoint.folder, folder, path)
        for file, value in texts.items():
            (folder / file).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    return total


def _is_file(path: Path, format: str, writer: Writer) -> bool:
    if path.is_dir():
        return False
    if path.suffix in (".safetensors", ".sft"):
        if writer.needs_config:
            raise ValueError(f"the {format} format needs a config.json, so save it to a folder, not to {path}")
        return True
    if path.exists() or path.suffix in sources.PICKLE_SUFFIXES:
        raise ValueError(f"{path} is neither a folder nor a name that ends in .safetensors")
    return False


def _is_tied_head(name: str, checkpoint: Checkpoint, writer: Writer) -> bool:
    """Other formats store a tied tensor under each name, except where transformers ties it again by itself."""
    ties_again = writer.needs_config and (checkpoint.config or {}).get("tie_word_embeddings", False)
    return bool(ties_again) and name in checkpoint.ties and name.endswith("lm_head.weight")


def _check_keys(layouts: dict[str, dict[str, Tensor]], entries: dict[str, Entry]) -> None:
    """Refuses names that a reader would take for a weight's scales."""
    for name, parts in layouts.items():
        reserved = [key for key in parts if key != name]
        if parts[name].dtype in FORMATS:
            reserved += [f"{name}_scale", f"{name}_input_scale"]
        if clashes := sorted({key for key in reserved if key in entries}):
            advice = "" if entries[name].recipe else "; make a Float8Tensor of them"
            raise ValueError(f"{some(clashes)} cannot be saved beside the fp8 weight {name}{advice}")


def _stem(folder: Path, config: dict | None) -> str:
    """How the names of the files of weights begin."""
    stem = "diffusion_pytorch_model" if "_diffusers_version" in (config or {}) else "model"
    entry_points = [file.name for file in folder.glob("*") if _role(file.name) == atomic.Role.ENTRY_POINT]
    if others := [name for name in entry_points if not name.startswith(stem)]:
        raise ValueError(f"{folder} holds another kind of model's {some(others)}; choose another folder")
    return stem


def _shards(stem: str, sizes: dict[str, int], limit: int) -> dict[str, list[str]]:
    """The names in each file. A weight stays with its scales."""
    groups: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if groups[-1] and used + size > limit:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += size
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {f"{stem}-{i:05}-of-{len(groups):05}.safetensors": names for i, names in enumerate(groups, 1)}


def _config_for(config: dict | None, writer: Writer, entries: dict[str, Entry]) -> dict[str, dict]:
    if config is None and not writer.needs_config:
        return {}
    config = without_quantization(config or {})
    dtypes = [dtype_name(entry.dtype) for entry in entries.values() if entry.recipe]
    if dtypes and (fields := writer.quantization_config(entries)):
        config["quantization_config"] = fields
    set_guard(config, bool(dtypes) and writer.needs_guard and "model_type" in config)
    if dtypes and writer.needs_config:  # where nothing else records what the weights stand for
        config |= {key: statistics.mode(dtypes) for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
    return {"config.json": config}


def _carry_side_files(source: Path, target: Path, destination: Path) -> None:
    for pattern in (*sources.SIDE_FILES, *sources.SIDE_FOLDERS):
        for file in source.glob(pattern):
            describes_old_weights = file.name.endswith(sources.INDEX) or file.name in _OTHER_CONFIGS
            is_users_own = file.name.startswith(("README", "LICENSE", "NOTICE")) and (destination / file.name).exists()
            if file.is_file() and not (describes_old_weights or is_users_own or file.name.startswith(".")):
                (copied := target / file.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copied)


def _role(name: str) -> atomic.Role:
    """For `atomic.new_files`. Pickled weights are left alone, since readers prefer safetensors."""
    shard = sources.SHARD.fullmatch(name)
    whole = shard["stem"] + shard["suffix"] if shard else name
    if whole in sources.ENTRY_POINTS and ".safetensors" in whole:
        return atomic.Role.PART if shard else atomic.Role.ENTRY_POINT
    return atomic.Role.PART if name in _OTHER_CONFIGS else atomic.Role.UNRELATED
