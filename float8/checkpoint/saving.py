"""Implements `save`, which makes a checkpoint of a model, a pipeline or a state dict in memory."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from float8._compat._diffusers import is_controlnet_list
from float8._compat._torch import unwrap_compiled
from float8._compat.classes import is_a
from float8.checkpoint.folder.dense_source import protect_dense_source
from float8.checkpoint.folder.origin import origin_of
from float8.checkpoint.folder.pipelines import KEEPS_DTYPES, new_pipeline
from float8.checkpoint.folder.side_files import PROCESSOR, TOKENIZER, json_bytes
from float8.checkpoint.intended_readers import ANOTHER_READER, refuse_wrappers
from float8.checkpoint.io.file_names import GENERATION_CONFIG
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.checkpoint.writing import FILE_SUFFIXES, MAX_SHARD_SIZE, SaveOptions, write_checkpoint
from float8.metadata import dtype_name, read_json
from float8.model.pipelines import is_pipeline, models_of
from float8.model.set_loras_state import refuse_set_loras
from float8.offload.weight_store import WeightStore, is_offloaded_to_disk
from float8.tensor import Float8Tensor
from float8.tensor.wrapper import Wrapper


def save(
    model_or_state_dict: Any,
    path: str | os.PathLike,
    format: str = "native",
    *,
    requantize: bool = False,
    max_shard_size: int = MAX_SHARD_SIZE,
    reader: str | None = None,
    overwrite_source: bool = False,
) -> None:
    """Saves a checkpoint. If that fails or is killed, what was at `path` stays whole.

    Args:
        model_or_state_dict: or a diffusers pipeline, of which each fp8 model is saved so, in a folder of its own.
        path: one file if it ends in .safetensors. Otherwise a folder, which also gets the config and tokenizer files of
            a transformers or diffusers model.
        format: "native", "compressed-tensors", "fp8", "comfy", or "dense" for plain bfloat16.
        requantize: lets weights that the format cannot hold be rounded again, or stored densely.
        max_shard_size: the most bytes of tensors in one file of a folder.
        reader: the program that is to open it: "vllm", "sglang", "transformers" or "comfyui". What that one would
            refuse or misread is an error. By default it is both servers for "compressed-tensors" and "fp8", and
            ComfyUI for "comfy". With "float8" or "other", no other program's rules are checked.
        overwrite_source: lets a model replace the dense weights that it was loaded from.
    """
    options = SaveOptions(format, requantize, max_shard_size, reader)
    path = Path(path).expanduser()
    if is_pipeline(model_or_state_dict):
        for name, model in () if overwrite_source else models_of(model_or_state_dict).items():
            protect_dense_source(unwrap_compiled(model), path / name)
        _save_pipeline(model_or_state_dict, path, options)
        return
    model = unwrap_compiled(model_or_state_dict)
    if not isinstance(model, nn.Module):
        write_checkpoint(_in_memory(model), path, options)
        return
    if is_offloaded_to_disk(model):
        raise ValueError("the model is offloaded to disk, so its parameters hold no values; save it before offloading")
    refuse_set_loras(model, "float8.save")
    if not overwrite_source:
        protect_dense_source(model, path)
    has_own_save = any(cls.__module__.startswith("sentence_transformers.") for cls in type(model).__mro__)
    if has_own_save and options.is_checked and path.suffix not in FILE_SUFFIXES:
        raise ValueError(f"sentence-transformers opens only what the model's own save writes. {ANOTHER_READER}")
    origin = None if path.suffix in FILE_SUFFIXES else origin_of(model)
    write_model(model, path, options, origin)
    if origin is None and path.is_dir() and getattr(model, "name_or_path", None) and not _has_tokenizer(path):
        message = f"the files that came with {model.name_or_path} cannot be found. Save its tokenizer to {path}"
        warnings.warn(message, stacklevel=2)


def write_model(
    model: nn.Module,
    path: str | os.PathLike,
    options: SaveOptions,
    origin: Path | None,
    more_entries: Mapping[str, Entry] = {},
) -> None:
    """Writes a model with its config, the side files in `origin`, and any more tensors that are to go with it."""
    checkpoint = _in_memory(WeightStore(model).state_dict())
    checkpoint.entries.update(more_entries)
    checkpoint.config, json_files = _configs_of(model)
    checkpoint.folder = origin
    is_for_others = options.format != "native" or (checkpoint.config and Path(path).suffix not in FILE_SUFFIXES)
    if options.is_checked and is_for_others and is_a(model, "PeftModel"):
        refuse_wrappers(checkpoint.entries, ANOTHER_READER)
        raise ValueError(f"the model has an adapter; save get_base_model() and the adapter apart. {ANOTHER_READER}")
    is_wrapper = "model_type" in (checkpoint.config or {}) and not is_a(model, "PreTrainedModel")
    if options.is_checked and options.format != "native" and is_wrapper:
        raise ValueError(
            f"its config describes the model inside this {type(model).__name__}; save that. {ANOTHER_READER}"
        )
    write_checkpoint(checkpoint, path, options, json_files=json_files, model=model)


def _has_tokenizer(folder: Path) -> bool:
    return any(TOKENIZER.fullmatch(file.name) or PROCESSOR.fullmatch(file.name) for file in folder.iterdir())


def _save_pipeline(pipeline: Any, folder: Path, options: SaveOptions) -> None:
    if folder.suffix in FILE_SUFFIXES or folder.is_file():
        raise ValueError(f"a pipeline is saved as a folder, not as {folder}. For one file, pass one of its models")
    # A modular pipeline makes its other components, such as an image processor, anew.
    names = pipeline.pretrained_component_names if is_a(pipeline, "ModularPipeline") else pipeline.components
    components = {name: unwrap_compiled(each) for name in names if (each := getattr(pipeline, name)) is not None}
    if is_controlnet_list(type(components.get("controlnet")).__name__):
        raise ValueError("the pipeline has a list of ControlNets. Save each by itself, and the pipeline without them")
    models = {name: each for name, each in components.items() if isinstance(each, nn.Module)}
    if offloaded := [name for name, model in models.items() if is_offloaded_to_disk(model) or _has_meta(model)]:
        raise ValueError(f"the pipeline's {' and '.join(offloaded)} hold no values; save it before offloading")
    for model in models.values():
        refuse_set_loras(model, "float8.save")
    refuse_wrappers([f"{name}.{key}" for name, model in models.items() for key in model.state_dict()])
    with new_pipeline(folder) as staged:
        for name, model in models.items():  # first, since only these can be refused
            if any(isinstance(parameter, Float8Tensor) for parameter in model.parameters()):
                write_model(components.pop(name), staged / name, options, origin_of(model))
        for name, component in components.items():
            component.save_pretrained(staged / name)
        pipeline.save_config(staged)
        index = staged / pipeline.config_name
        index.write_bytes(json_bytes(read_json(index) | {KEEPS_DTYPES: True}))


def _has_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def _in_memory(state: Mapping[str, Tensor]) -> Checkpoint:
    if not isinstance(state, Mapping):
        raise TypeError(f"save takes a model, a pipeline or a state dict, not a {type(state).__name__}")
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
        checkpoint.entries[name] = Entry.of(tensor, name)
        if tensor.numel() and (first := first_names.setdefault(_identity(tensor), name)) != name:
            checkpoint.ties[name] = first
    return checkpoint


def _identity(tensor: Tensor) -> tuple:
    if isinstance(tensor, Float8Tensor):
        return tensor._layout, *map(_identity, tensor._inner_tensors())
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _configs_of(model: Any) -> tuple[dict | None, dict[str, dict]]:
    """Returns the model's config.json, and its other JSON files by name."""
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
    return fields, {} if generation is None else {GENERATION_CONFIG: json.loads(generation.to_json_string())}
