"""Other libraries' models. A library is imported only once it is in use."""

import importlib.util

from torch import nn

from float8._compat._diffusers import has_diffusers
from float8._compat._transformers import OLDEST_TRANSFORMERS, has_transformers
from float8._compat.classes import is_a
from float8.integrations import diffusers_saving, fused_projections, peft  # noqa: F401  # these register hooks
from float8.integrations.pretrained import from_pretrained
from float8.model.conversion import AFTER_QUANTIZING
from float8.model.sensitive_layers import outermost_diffusers_models
from float8.tensor.loading import add_load_hooks

__all__ = ["from_pretrained", "registered_config"]


def registered_config() -> type:
    """Returns `Float8Config`, once each library that is installed knows its quantizer."""
    if importlib.util.find_spec("transformers") or not has_diffusers():  # with neither, this says what is missing
        import float8.integrations.transformers
    if has_diffusers():
        import float8.integrations.diffusers  # noqa: F401
    from float8.integrations.config import Float8Config

    return Float8Config


def _enable_save_pretrained(model: nn.Module) -> None:
    """Registers the model's quantizers. With an older library, save_pretrained raises and points to float8.save."""
    for module in model.modules():
        if is_a(module, "PreTrainedModel") and has_transformers(OLDEST_TRANSFORMERS):
            from float8.integrations import transformers

            transformers.update_quantizer(module)
    for module in outermost_diffusers_models(model):
        if has_diffusers() and hasattr(module, "config"):
            from float8.integrations import diffusers

            diffusers.update_quantizer(module)


AFTER_QUANTIZING.extend([add_load_hooks, _enable_save_pretrained])
