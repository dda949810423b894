"""A diffusers model from a checkpoint in diffusers' layout or in the model's original one, as ComfyUI's files are."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import nn

from float8._compat._diffusers import keeps_float32, single_file
from float8.checkpoint import Checkpoint, Entry
from float8.checkpoint.architecture import named_class
from float8.checkpoint.folder.config import without_quantization
from float8.checkpoint.into_model import fill_model
from float8.checkpoint.layouts import with_current_attention_names
from float8.checkpoint.rearranging import rearranged
from float8.metadata import CheckpointError
from float8.model.pipelines import is_denoiser
from float8.names.denoisers import architecture_of
from float8.recipe import DENSE_DTYPES
from float8.tensor import Float8Tensor

_DENOISER_PREFIX = "model.diffusion_model."  # beside it, a file may hold a VAE and text encoders


def dtype_option(options: dict[str, Any]) -> Any:
    """Takes the dtype out of the options, under either of its names."""
    older_name = options.pop("torch_dtype", None)
    return options.pop("dtype", None) or older_name


def diffusers_model(checkpoint: Checkpoint, source: Any, model_class: Any, options: dict[str, Any]) -> nn.Module:
    import accelerate
    import diffusers

    dtype = dtype_option(options)
    if dtype not in (None, *DENSE_DTYPES):
        raise TypeError(f"dtype is what the model computes in, such as torch.bfloat16, not {dtype!r}")
    config, folder = without_quantization(checkpoint.config or {}), checkpoint.folder
    model_class = model_class or named_class(diffusers, config.get("_class_name"), checkpoint.folder)
    if unknown := sorted(options.keys() - _converter_options(model_class)):
        known = ", ".join(["dtype", *_converter_options(model_class)])
        raise TypeError(
            f"a {model_class.__name__} takes no {', '.join(unknown)}, only {known}. "
            "To place it, move the result with .to(), or offload it"
        )
    with accelerate.init_empty_weights(include_buffers=False):  # some buffers are computed, and are in no checkpoint
        model = model_class.from_config(config)
        architecture = architecture_of(model, model.state_dict())
        if switches := architecture and architecture.switched_on_by(checkpoint.entries):
            model = model_class.from_config(config, **switches)
    checkpoint = with_current_attention_names(checkpoint, model)
    if not checkpoint.entries.keys() >= model.state_dict().keys():
        # Such files mix dtypes freely, since ComfyUI casts each weight as it uses it.
        dtype = dtype or next((entry.dtype for entry in checkpoint.entries.values() if entry.recipe), None)
        checkpoint = _in_diffusers_layout(checkpoint, model, source, options)
    fill_model(model, checkpoint, source)
    del checkpoint  # a converted one would keep each tensor alive beside its cast
    for name, tensor in model.state_dict(keep_vars=True).items() if dtype else ():
        if tensor.is_floating_point():
            wanted = torch.float32 if keeps_float32(model, name) else dtype
            # To an fp8 weight the dtype is a label, and `to` would copy the data.
            tensor.data = tensor._with(dtype=wanted) if isinstance(tensor, Float8Tensor) else tensor.data.to(wanted)
    if folder is not None:
        model.register_to_config(_name_or_path=str(folder))  # as diffusers does
    return model.eval()


def _converter_options(model_class: type) -> list[str]:
    convert = single_file(model_class).convert
    parameters = inspect.signature(convert).parameters.values() if convert else ()
    return [each.name for each in parameters if each.default is not each.empty and each.name != "config"]


def _has_names_of(model: nn.Module, checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint has all of the model's names, under any prefix."""
    endings = {key.split(".", depth)[-1] for key in checkpoint.entries for depth in range(key.count(".") + 1)}
    return endings >= model.state_dict().keys()


def _in_diffusers_layout(checkpoint: Checkpoint, model: Any, source: Any, options: dict[str, Any]) -> Checkpoint:
    convert, subfolder = single_file(type(model))
    keys = [key for key in checkpoint.entries if key.startswith(_DENOISER_PREFIX)]
    if keys and is_denoiser(subfolder or ""):
        denoiser = dataclasses.replace(checkpoint, entries={key: checkpoint.entries[key] for key in keys})
        checkpoint = rearranged(denoiser, [], {key: key.removeprefix(_DENOISER_PREFIX) for key in keys})
    has_table = architecture_of(model, model.state_dict()) and not options  # Only the converter knows its options.
    if convert is None or has_table or _has_names_of(model, checkpoint):
        return checkpoint  # `fill_model` finds a prefix, and reads the tables of names

    tensors = {key: entry.read() for key, entry in checkpoint.entries.items()}
    try:
        converted = convert(checkpoint=tensors, config=model.config, **options)
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        message = f"it is not a whole {type(model).__name__}, in diffusers' layout or in the original one: {cause}"
        raise CheckpointError(message, source) from None
    entries = {name: Entry.of(tensor, source) for name, tensor in converted.items()}
    return dataclasses.replace(checkpoint, entries=entries, ties={})
