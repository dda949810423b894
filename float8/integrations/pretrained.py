"""`from_pretrained`: the model that a checkpoint's config.json describes, with its weights kept in fp8."""

import os
from typing import Any

from torch import Tensor, nn

from float8.checkpoint import Checkpoint, Entry, open_checkpoint
from float8.checkpoint.config import QUANTIZATION_KEYS, set_guard, without_quantization
from float8.checkpoint.into_model import fill_model
from float8.integrations.completeness import check_complete
from float8.model._transformers import MODEL_CLASSES
from float8.model.metadata import CheckpointError


def from_pretrained(
    name_or_folder: str | os.PathLike, *, model_class: Any = None, activations: str | None = None, **options: Any
) -> Any:
    """Opens a transformers or diffusers model in any format that `load` reads. Code in the folder is never run.

    Args:
        model_class: by default, the one that config.json names.
        activations: as for `load`.
        options: for transformers' own `from_pretrained`, such as `dtype` and `device_map`.
    """
    checkpoint = open_checkpoint(name_or_folder, activations, mapped=not options.get("disable_mmap"))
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

    folder, entries = str(checkpoint.folder), checkpoint.entries
    dtype = options.pop("dtype", "auto")
    given = {key: options.pop(key) for key in ("quantization_config",) if key in options}
    configs = getattr(model_class, "config_class", None) or transformers.AutoConfig
    config, options = configs.from_pretrained(folder, return_unused_kwargs=True, trust_remote_code=False, **options)
    options.pop("trust_remote_code", None)
    options.pop("name_or_path", None)
    for section in (config, config.get_text_config(decoder=True)):
        for key in QUANTIZATION_KEYS:
            vars(section).pop(key, None)
    set_guard(vars(config), None)
    weights = [entry for entry in entries.values() if entry.recipe]
    if weights:
        config.quantization_config = Float8Config.of_stored(checkpoint)
    floats = weights or [entry for entry in entries.values() if entry.dtype.is_floating_point]
    config.dtype = config.dtype or (floats[0].dtype if floats else None)
    if os.path.isfile(os.path.join(folder, "generation_config.json")):
        options.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(folder))

    model_class = model_class or _named_class(transformers, (config.architectures or ["AutoModel"])[0], folder)
    if mapping := getattr(model_class, MODEL_CLASSES, None):
        model_class = mapping[type(config)]  # an Auto class would look for the weights itself
    state = {key: _Unread(entry) for key, entry in entries.items()}
    wants_report = options.pop("output_loading_info", False)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, **given, **options
    )
    if not weights:  # or the quantizer has checked
        check_complete(model, report["missing_keys"], (), checkpoint.config or {}, folder)
    model.name_or_path = model.config.name_or_path = folder
    return (model, report) if wants_report else model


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
