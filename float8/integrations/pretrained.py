"""`from_pretrained`: the model that a checkpoint's config.json describes, with its weights kept in fp8."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from float8.checkpoint import Checkpoint, Entry, experts, open_checkpoint
from float8.checkpoint.architecture import transformers_config
from float8.checkpoint.config import without_quantization
from float8.checkpoint.hub import HubOptions
from float8.checkpoint.into_model import fill_model
from float8.integrations.completeness import check_complete
from float8.model._transformers import MODEL_CLASSES
from float8.model.metadata import CheckpointError, blame, get, read_json


def from_pretrained(
    name_or_folder: str | os.PathLike,
    *,
    model_class: Any = None,
    activations: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
    **options: Any,
) -> Any:
    """Opens a transformers or diffusers model in any format that `load` reads. Code in the folder is never run.

    Args:
        model_class: by default, the one that config.json names.
        activations, revision, token, cache_dir, local_files_only, subfolder: as for `load`.
        options: for transformers' own `from_pretrained`, such as `dtype` and `device_map`.
    """
    hub = HubOptions(revision, token, cache_dir, local_files_only, subfolder)
    checkpoint = open_checkpoint(name_or_folder, activations, hub, mapped=not options.get("disable_mmap"))
    if checkpoint.config is None:
        raise CheckpointError(
            "no config.json says what model it is; build one, and use float8.load_", str(name_or_folder)
        )
    if "_diffusers_version" not in checkpoint.config:
        return _transformers_model(checkpoint, model_class, options)
    if options:
        raise TypeError(f"a diffusers model takes no {', '.join(options)}; cast or move the result with .to()")
    model = _empty_diffusers_model(checkpoint, model_class)
    fill_model(model, checkpoint, name_or_folder)
    return model.eval()


class _Unread:
    """Stands where transformers expects a slice of a safetensors file, and so is read only when its turn comes."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry

    def __getitem__(self, index: Any) -> Tensor:
        return self.entry.read()[index]

    def get_shape(self) -> list[int]:
        return list(self.entry.shape)

    def is_floating_point(self) -> bool:
        return self.entry.dtype.is_floating_point


def _transformers_model(checkpoint: Checkpoint, model_class: Any, options: dict[str, Any]) -> Any:
    import transformers

    from float8.integrations.transformers import Float8Config

    folder, dtype = str(checkpoint.folder), options.pop("dtype", "auto")
    given = {key: options.pop(key) for key in ("quantization_config",) if key in options}
    model_class, config, options = _class_and_config(checkpoint, model_class, options)
    checkpoint = experts.stacked(checkpoint, config.model_type)
    entries = checkpoint.entries
    weights = [entry for entry in entries.values() if entry.recipe]
    if weights:
        config.quantization_config = Float8Config.of_stored(checkpoint)
    floats = weights or [entry for entry in entries.values() if entry.dtype.is_floating_point]
    config.dtype = config.dtype or (floats[0].dtype if floats else None)
    if (file := Path(folder, "generation_config.json")).is_file():
        options.setdefault("generation_config", transformers.GenerationConfig.from_dict(read_json(file)))

    state = {key: _Unread(entry) for key, entry in entries.items()}
    wants_report = options.pop("output_loading_info", False)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **given, **options
    )
    if not weights:  # or the quantizer has checked
        check_complete(model, report["missing_keys"], (), checkpoint.config or {}, folder)
    model.name_or_path = model.config.name_or_path = folder
    return (model, report) if wants_report else model


def _class_and_config(checkpoint: Checkpoint, model_class: Any, options: dict[str, Any]) -> tuple[Any, Any, dict]:
    """Also returns the options that the config did not take."""
    import transformers

    fields, config_class = checkpoint.config or {}, getattr(model_class, "config_class", None)
    with blame(Path(checkpoint.folder or "", "config.json")):
        names = get(fields, "architectures", list, None) or ["AutoModel"]
        if config_class is None and (model_type := get(fields, "model_type", str)) not in transformers.CONFIG_MAPPING:
            is_known = hasattr(getattr(transformers, str(names[0]), None), "config_class")
            known = f"transformers.{names[0]}" if is_known else "..."
            raise ValueError(
                f"transformers does not know the model_type {model_type!r}, and code in the folder is never run. "
                f"If the model has another's architecture, pass that class: model_class={known}"
            )
    config, options = transformers_config(fields, config_class, **options)
    model_class = model_class or _named_class(transformers, names[0], checkpoint.folder)
    if mapping := getattr(model_class, MODEL_CLASSES, None):  # an Auto class would look for the weights itself
        if type(config) not in mapping:
            raise CheckpointError(f"{model_class.__name__} has no model for {type(config).__name__}", checkpoint.folder)
        classes = found if isinstance(found := mapping[type(config)], tuple | list) else [found]
        model_class = next((each for each in classes if each.__name__ in names), classes[0])
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
    return model_class, config, options


def _empty_diffusers_model(checkpoint: Checkpoint, model_class: Any) -> nn.Module:
    import accelerate
    import diffusers

    config = without_quantization(checkpoint.config or {})
    model_class = model_class or _named_class(diffusers, config.get("_class_name"), checkpoint.folder)
    with accelerate.init_empty_weights(include_buffers=False):  # some buffers are computed, and are in no checkpoint
        return model_class.from_config(config)


def _named_class(library: Any, name: Any, folder: Any) -> Any:
    found = getattr(library, str(name), None)
    if not (isinstance(found, type) and hasattr(found, "from_pretrained")):
        raise CheckpointError(f"{library.__name__} has no model {name!r}; pass its class as model_class", folder)
    return found
