"""Merging LoRAs into fp8 weights without losing them to rounding."""

from float8.lora.apply import apply_lora_
from float8.lora.merge import merge_lora
from float8.lora.switching import set_loras

__all__ = ["apply_lora_", "merge_lora", "set_loras"]
