"""`from_pretrained`: the model or pipeline that a checkpoint's config describes, with its weights kept in fp8."""

import os
from typing import Any

import torch

from float8._compat._diffusers import is_diffusers_class
from float8.checkpoint import Checkpoint
from float8.checkpoint.folder.pipelines import KEEPS_DTYPES, Pipeline, open_checkpoint_or_pipeline
from float8.checkpoint.io.file_names import MODULAR_INDEX
from float8.checkpoint.io.hub import HubOptions
from float8.integrations.diffusers_models import diffusers_model, dtype_option
from float8.integrations.given_config import given_config
from float8.integrations.transformers_models import transformers_model
from float8.metadata import CheckpointError
from float8.model.pipelines import is_denoiser


def from_pretrained(
    name_or_folder: str | os.PathLike,
    *,
    model_class: Any = None,
    config: Any = None,
    variant: str | None = None,
    activations: str | None = None,
    plain_cast: bool = False,
    mmap: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
    **options: Any,
) -> Any:
    """Opens a transformers or diffusers model, or a pipeline, in any format that `load` reads.

    Code in the folder is never run.

    Args:
        model_class: by default, the one that config.json names.
        config: for a file that has no config.json, such as a denoiser in its original layout: a dict, a JSON file, or
            the folder or hub name of the same model or its pipeline.
        variant: takes the files that are named like model.fp16.safetensors.
        activations, plain_cast, mmap, revision, token, cache_dir, local_files_only, subfolder: as for `load`.
        options: for the library's own `from_pretrained`, such as `dtype`, transformers' `device_map`, and a pipeline's
            components. A diffusers model takes `dtype`, and the options of its converter, such as `qkv_layout`.
    """
    hub = HubOptions(revision, token, cache_dir, local_files_only, subfolder, variant)
    found = open_checkpoint_or_pipeline(name_or_folder, activations, hub, plain_cast=plain_cast, mapped=mmap)
    if isinstance(found, Pipeline):
        if config is not None:
            raise TypeError(f"{name_or_folder} is a pipeline, whose models have their own configs; leave out config")
        return _pipeline(found, model_class, options)
    if config is not None:
        found.config = given_config(config, model_class, hub)
    if found.config is None:
        advice = "pass model_class and config, or build one and use float8.load_"
        raise CheckpointError(f"no config.json says what model it is; {advice}", str(name_or_folder))
    return _model(found, name_or_folder, model_class, options)


def _model(checkpoint: Checkpoint, source: Any, model_class: Any, options: dict[str, Any]) -> Any:
    if "_diffusers_version" in (checkpoint.config or {}) or is_diffusers_class(model_class):
        return diffusers_model(checkpoint, source, model_class, options)
    return transformers_model(checkpoint, model_class, options)


def _pipeline(pipeline: Pipeline, pipeline_class: Any, options: dict[str, Any]) -> Any:
    """Opens the models that have fp8 weights, and leaves the rest of the pipeline to diffusers."""
    import diffusers

    if options.get("device_map") is not None:
        raise TypeError("a pipeline takes no device_map; move the result with .to(), or offload it")
    checkpoints = {name: pipeline.open(name) for name in pipeline.models if name not in options}
    fp8 = [name for name, each in checkpoints.items() if each.has_fp8]
    fp8.sort(key=is_denoiser, reverse=True)
    dtype = dtype_option(options) or _default_dtypes(pipeline, checkpoints, fp8)
    for name in fp8:
        options[name] = _model(checkpoints[name], pipeline.folder / name, None, {"dtype": _dtype_of(name, dtype)})
    if pipeline.has_controlnet_list:
        import float8.integrations.diffusers  # noqa: F401  # It lets diffusers open fp8 ones.
    if pipeline_class is None:
        is_modular = pipeline.index_path.name == MODULAR_INDEX
        pipeline_class = diffusers.ModularPipeline if is_modular else diffusers.DiffusionPipeline
    if hasattr(pipeline_class, "load_components"):
        result = _modular_pipeline(pipeline, pipeline_class, dtype, options)
    else:
        result = pipeline_class.from_pretrained(
            str(pipeline.folder), dtype=dtype, variant=pipeline.variant, trust_remote_code=False, **options
        )
    pipeline.check_unchanged()
    return result


def _dtype_of(component: str, dtype: Any) -> Any:
    return dtype.get(component, dtype.get("default", torch.float32)) if isinstance(dtype, dict) else dtype


def _modular_pipeline(pipeline: Pipeline, pipeline_class: Any, dtype: Any, options: dict[str, Any]) -> Any:
    """Loads the components that the folder holds one by one, since `load_components` would only log a failure."""
    own_options = {key: options.pop(key) for key in ("components_manager", "collection", "workflow") if key in options}
    result = pipeline_class.from_pretrained(str(pipeline.folder), trust_remote_code=False, **own_options)
    if unknown := options.keys() - result.components.keys() - result.config.keys() - {*pipeline.models}:
        raise TypeError(f"a {type(result).__name__} takes no {', '.join(sorted(unknown))}")
    for name in pipeline.components:
        if name in result.pretrained_component_names and name not in options:
            variant = {"variant": pipeline.variant} if pipeline.has_variant(name) else {}
            source = {"pretrained_model_name_or_path": str(pipeline.folder), "subfolder": name, **variant}
            spec = result.get_component_spec(name)
            options[name] = spec.load(**source, dtype=_dtype_of(name, dtype), trust_remote_code=False)
    result.update_components(**options)
    return result


def _default_dtypes(pipeline: Pipeline, checkpoints: dict[str, Checkpoint], fp8: list[str]) -> dict[str, torch.dtype]:
    """The models of a pipeline that `save` wrote keep their dtypes.

    Published pipelines store theirs in dtypes that do not run together, so there they get the denoiser's. The exception
    is Wan's VAE, which is meant to run in float32, and whose pipelines cast what they give it.
    """
    stored = {name: checkpoint.main_dtype() for name, checkpoint in checkpoints.items()}
    index = pipeline.index
    own = stored if index.get(KEEPS_DTYPES) else {}
    if fp8 and "AutoencoderKLWan" in index.get("vae", ()) and stored.get("vae") == torch.float32:
        own = own | {"vae": torch.float32}
    return own | {"default": stored[fp8[0]] if fp8 else torch.float32}
