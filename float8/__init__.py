"""FP8 weights that simply work in PyTorch. Only the names in `__all__` are public; every submodule is private."""

from float8 import compile as _compile  # noqa: F401  # it registers its handlers
from float8.accuracy.calibration import calibrate
from float8.accuracy.comparison import compare
from float8.attention import scaled_dot_product_attention, set_attention
from float8.checkpoint import load, load_, save
from float8.explanation import explain
from float8.generation import generate
from float8.integrations import from_pretrained
from float8.integrations import registered_config as _registered_config
from float8.lora import apply_lora_, merge_lora, set_loras
from float8.model.conversion import dequantize_, quantize_
from float8.recipe import Recipe
from float8.tensor import Float8Tensor, quantize, stochastic_round
from float8.tensor.base import _rebuild as _rebuild
from float8.tensor.loading import _quantize_loaded as _quantize_loaded
from float8.training.adamw import AdamW
from float8.training.gradients import set_gradients

__all__ = [
    "AdamW",
    "Float8Tensor",
    "Recipe",
    "apply_lora_",
    "calibrate",
    "compare",
    "dequantize_",
    "explain",
    "from_pretrained",
    "generate",
    "load",
    "load_",
    "merge_lora",
    "quantize",
    "quantize_",
    "save",
    "scaled_dot_product_attention",
    "set_attention",
    "set_gradients",
    "set_loras",
    "stochastic_round",
]


def __getattr__(name: str) -> type:
    """Imports `Float8Config` and `KVCache` only on request. They are public too, but need transformers or diffusers."""
    if name == "Float8Config":
        return _registered_config()
    if name == "KVCache":
        from float8.generation.cache import KVCache

        return KVCache
    raise AttributeError(f"module 'float8' has no attribute {name!r}")
