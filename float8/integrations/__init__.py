"""Other libraries' models. A library is imported only once it is in use."""

from torch import nn

from float8.integrations import diffusers_calls, peft  # noqa: F401  # these register handlers
from float8.integrations.pretrained import from_pretrained
from float8.model._transformers import OLDEST_TRANSFORMERS, has_transformers
from float8.model.conversion import AFTER_QUANTIZING
from float8.model.selection import is_a

__all__ = ["from_pretrained"]


def _enable_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        # With an older release, save_pretrained raises and points to float8.save.
        if is_a(module, "PreTrainedModel") and has_transformers(OLDEST_TRANSFORMERS):
            from float8.integrations.transformers import update_quantizer

            update_quantizer(module)


AFTER_QUANTIZING.append(_enable_save_pretrained)
