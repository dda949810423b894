"""Reads the options of a LoRA that has no config from its header, most of which is notes on the training."""

import math
import re
from typing import Any

from torch import Tensor

from float8.metadata import expect, parse_json

_WHOLE_CONFIGS = ("lora_config", "adapter_config", "peft_config")
_ALPHAS = ("alpha", "lora_alpha")
_NOTES = re.compile(r"ss_(?!network_alpha$)|modelspec\.|.*(guidance|cfg|loss|noise|lr|ema)[_.]")
_ABOUT_SCALE = re.compile(r"(?<![a-z])(alphas?|scales?|scaling)(?![a-z])")
_ABOUT_FORM = re.compile(r"rs_?lora|layout|transpos|interleav|rotat|pissa|init_lora_weights")


def options_in_header(header: dict[str, str], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Gives PEFT's options. A key that may bear on the result and is not understood is refused."""
    if key := next((key for key in _WHOLE_CONFIGS if key in header), None):
        return expect(parse_json(header[key]), dict, f"the {key} in its header")
    has_own_alphas = any(key.endswith(".alpha") for key in tensors)  # they outrank the header, as in diffusers
    alphas = set()
    for key, text in header.items():
        name = key.lower()
        if _NOTES.match(name) or text.lower() in ("", "false", "none", "null"):
            continue
        is_about_scale = _ABOUT_SCALE.search(name) and not has_own_alphas
        if is_about_scale and name in _ALPHAS and math.isfinite(_number(text)):
            alphas.add(_number(text))
        elif _ABOUT_FORM.search(name) or (is_about_scale and not _is_unit_scale(name, text, header)):
            raise ValueError(
                f"its header sets {key} to {text[:80]!r}, which may or may not be part of its tensors already. "
                "To merge them as they are, pass them as a dict, with any scale as the strength"
            )
    if len(alphas) > 1:
        raise ValueError("the alpha and the lora_alpha in its header differ")
    return {"lora_alpha": alphas.pop()} if alphas else {}


def _is_unit_scale(name: str, text: str, header: dict[str, str]) -> bool:
    """Converters fold a trainer's alpha into the factors and keep its notes, so only one equal to the rank is clear."""
    if "alpha" not in name:
        return _number(text) == 1
    return any(_number(header.get(name.replace("alpha", rank), "")) == _number(text) for rank in ("dim", "rank"))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
