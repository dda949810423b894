"""Builds a transformers model from a checkpoint of any format, through transformers' own loader."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from float8._compat._transformers import MODEL_CLASSES
from float8.checkpoint import Checkpoint, Entry
from float8.checkpoint.architecture import named_class, transformers_config
from float8.checkpoint.folder.dense_source import note_source
from float8.checkpoint.layouts import with_stacked_experts
from float8.integrations.completeness import check_complete
from float8.metadata import CheckpointError, blame, get, read_json
from float8.names.language_models import ONE_EXPERT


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


def transformers_model(checkpoint: Checkpoint, model_class: Any, options: dict[str, Any]) -> Any:
    import transformers

    from float8.integrations.transformers import config_of_stored

    folder, dtype = str(checkpoint.folder or ""), options.pop("dtype", "auto")
    given = {key: options.pop(key) for key in ("quantization_config",) if key in options}
    model_class, config, options = _class_and_config(checkpoint, model_class, options)
    if any(map(ONE_EXPERT.fullmatch, checkpoint.entries)):
        with torch.device("meta"):
            empty = model_class(copy.deepcopy(config))
        checkpoint = with_stacked_experts(checkpoint, empty)
    entries = checkpoint.entries
    weights = [entry for entry in entries.values() if entry.recipe]
    if weights:
        config.quantization_config = config_of_stored(checkpoint)
    floats = weights or [entry for entry in entries.values() if entry.dtype.is_floating_point]
    config.dtype = config.dtype or (floats[0].dtype if floats else None)
    if folder and (file := Path(folder, "generation_config.json")).is_file():
        generation_class = getattr(model_class, "generation_config_class", transformers.GenerationConfig)
        options.setdefault("generation_config", generation_class.from_dict(read_json(file)))

    state = {key: _Unread(entry) for key, entry in entries.items()}
    wants_report = options.pop("output_loading_info", False)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **given, **options
    )
    if not weights:  # or the quantizer has checked
        check_complete(model, report["missing_keys"], (), checkpoint.config or {}, folder)
    model.name_or_path = model.config.name_or_path = folder
    note_source(model, checkpoint)
    return (model, report) if wants_report else model


def _class_and_config(checkpoint: Checkpoint, model_class: Any, options: dict[str, Any]) -> tuple[Any, Any, dict]:
    """Returns the model's class, its config, and the options that the config did not take."""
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
    model_class = model_class or named_class(transformers, names[0], checkpoint.folder)
    if mapping := getattr(model_class, MODEL_CLASSES, None):  # an Auto class would look for the weights itself
        if type(config) not in mapping:
            raise CheckpointError(f"{model_class.__name__} has no model for {type(config).__name__}", checkpoint.folder)
        classes = found if isinstance(found := mapping[type(config)], tuple | list) else [found]
        model_class = next((each for each in classes if each.__name__ in names), classes[0])
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
    return model_class, config, options
