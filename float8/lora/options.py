"""PEFT's options for an adapter: the scale of each layer, and what cannot be merged."""

import math
import re
from typing import Any

from float8.model.metadata import expect, get

_KINDS = ("LORA", "LOKR", "LOHA")
# The others, such as PiSSA, OLoRA and LoftQ, changed the base weights before training.
_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT names a variant `use_x` or `x_config`. Those that are not listed here may compute something else.
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication|trainable_token_indices")
_MERGEABLE_VARIANTS = (
    *("use_rslora", "use_dora", "use_effective_conv2d", "runtime_config", "megatron_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),  # `init_lora_weights` decides
)


class Options:
    def __init__(self, fields: dict[str, Any]) -> None:
        if (kind := get(fields, "peft_type", str, "LORA")) not in _KINDS:
            raise ValueError(f"it is PEFT's {kind}, and only {', '.join(_KINDS)} can be merged. Use merge_and_unload")
        if (initialization := fields.get("init_lora_weights")) not in _INITIALIZATIONS:
            raise ValueError(
                f"it was trained with init_lora_weights={initialization!r}, so it may need other base weights. "
                "PEFT converts it to a plain LoRA if save_pretrained gets path_initial_model_for_weight_conversion"
            )
        for option, value in fields.items():
            if value and _VARIANT.fullmatch(option) and option not in _MERGEABLE_VARIANTS:
                raise ValueError(f"it was trained with {option}, so it cannot be merged as up @ down")
        self._alpha = get(fields, "lora_alpha" if kind == "LORA" else "alpha", int | float, None)
        self._rank = get(fields, "r", int, None)
        self._alphas, self._ranks = _patterns(fields, "alpha_pattern"), _patterns(fields, "rank_pattern")
        self._is_rank_stabilized = bool(fields.get("use_rslora"))
        self.is_dora = bool(fields.get("use_dora"))
        names = get(fields, "target_parameters", list, [])
        self.target_parameters = [expect(name, str, "each of 'target_parameters'") for name in names]

    def rank_of(self, layer: str) -> float | None:
        return _for_layer(self._ranks, layer, self._rank)

    def scale_of(self, layer: str, rank: int | None) -> float:
        """`rank` is that of the layer's factors, if it has any."""
        alpha, divisor = _for_layer(self._alphas, layer, self._alpha), rank or self.rank_of(layer) or 1
        if alpha is None:
            alpha = divisor
        return alpha / (math.sqrt(divisor) if self._is_rank_stabilized else divisor)


def _patterns(fields: dict[str, Any], option: str) -> dict[re.Pattern, float]:
    patterns = {}
    for pattern, number in get(fields, option, dict, {}).items():
        try:
            patterns[re.compile(rf"(.*\.)?({pattern})")] = expect(number, int | float, f"{pattern!r} in {option!r}")
        except re.error as error:
            raise ValueError(f"{pattern!r} in {option!r} is not a regular expression: {error.msg}") from None
    return patterns


def _for_layer(patterns: dict[re.Pattern, float], layer: str, default: float | None) -> float | None:
    """PEFT matches a pattern against the end of a layer's name, or with ^ against all of it."""
    names = (layer.removeprefix("base_model.model."), layer.partition(".")[2])
    return next((number for pattern, number in patterns.items() if any(map(pattern.fullmatch, names))), default)
