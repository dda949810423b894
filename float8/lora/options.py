"""Reads PEFT's options for an adapter, which give each layer's scale and show what cannot be merged."""

import math
import re
from typing import Any

from float8.metadata import expect, get, refuse_unknown, regex

_KINDS = ("LORA", "LOKR", "LOHA")
# The others, such as PiSSA, OLoRA and LoftQ, changed the base weights before training.
_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_UNDERSTOOD = {
    *("peft_type", "peft_version", "init_lora_weights", "r", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_parameters", "auto_mapping", "lora_B_layout", "unsloth_fused_expert_lora"),
}
_HARMLESS = {
    # What it was trained on, and by what.
    *("task_type", "base_model_name_or_path", "revision", "unsloth_training_method"),
    # Which tensors it has, and their shapes, which the file itself shows.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_bias", "fan_in_fan_out", "ensure_weight_tying", "use_effective_conv2d", "decompose_both"),
    "decompose_factor",
    # How it was trained or is to be run.
    *("lora_dropout", "rank_dropout", "rank_dropout_scale", "module_dropout", "init_weights", "inference_mode"),
    *("runtime_config", "megatron_config", "megatron_core", "merge_weights", "lora_dtype", "lorap_lr_ratio"),
    "lorap_emb_lr",
    # These count only with an `init_lora_weights` or a `use_qalora` that is itself checked.
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config", "qalora_group_size"),
}


class Options:
    def __init__(self, fields: dict[str, Any]) -> None:
        if (kind := get(fields, "peft_type", str, "LORA")) not in _KINDS:
            raise ValueError(f"it is PEFT's {kind}, and only {', '.join(_KINDS)} can be merged. Use merge_and_unload")
        if (initialization := fields.get("init_lora_weights")) not in _INITIALIZATIONS:
            raise ValueError(
                f"it was trained with init_lora_weights={initialization!r}, so it may need other base weights. "
                "PEFT converts it to a plain LoRA if save_pretrained gets path_initial_model_for_weight_conversion"
            )
        alpha_key = "lora_alpha" if kind == "LORA" else "alpha"
        refuse_unknown(fields, {alpha_key, *_UNDERSTOOD, *_HARMLESS})
        self.fields = fields
        self._alpha = get(fields, alpha_key, int | float, None)
        self._rank = get(fields, "r", int, None)
        self._alphas, self._ranks = _patterns(fields, "alpha_pattern"), _patterns(fields, "rank_pattern")
        if not all(map(math.isfinite, (self._alpha or 0, *self._alphas.values()))):
            raise ValueError(f"its {alpha_key} or its alpha_pattern is not finite")
        self._is_rank_stabilized = bool(fields.get("use_rslora"))
        self.is_dora = bool(fields.get("use_dora"))
        names = get(fields, "target_parameters", list, [])
        self.target_parameters = [expect(name, str, "each of 'target_parameters'") for name in names]

    def rank_of(self, layer: str) -> float | None:
        return _for_layer(self._ranks, layer, self._rank)

    def scale_of(self, layer: str, rank: int | None) -> float:
        """Returns what the layer's update is multiplied by. `rank` is that of its factors, if it has any."""
        alpha, divisor = _for_layer(self._alphas, layer, self._alpha), rank or self.rank_of(layer) or 1
        if alpha is None:
            alpha = divisor
        return alpha / (math.sqrt(divisor) if self._is_rank_stabilized else divisor)


def _patterns(fields: dict[str, Any], option: str) -> dict[re.Pattern, float]:
    patterns = {}
    for pattern, number in get(fields, option, dict, {}).items():
        what = f"{pattern!r} in {option!r}"
        patterns[regex(rf"(.*\.)?({pattern})", what)] = expect(number, int | float, what)
    return patterns


def _for_layer(patterns: dict[re.Pattern, float], layer: str, default: float | None) -> float | None:
    """Returns the number of the first pattern that matches the end of a layer's name, or with ^ all of it."""
    names = (layer.removeprefix("base_model.model."), layer.partition(".")[2])
    return next((number for pattern, number in patterns.items() if any(map(pattern.fullmatch, names))), default)
