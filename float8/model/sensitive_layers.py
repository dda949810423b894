"""The layers of a diffusers model that cost much accuracy in fp8 and save little, mostly by its own account."""

import collections
import re
from collections.abc import Iterator

from torch import nn

from float8._compat._diffusers import PRECISION_CRITICAL, is_controlnet_list, is_diffusers_class, keeps_float32

_FINAL_LAYER = re.compile(r"(\w+_)?(proj_out|norm_out|conv_out|final_layer)(_\d)?(\.|$)")
# Of the model's parameters, summed over its blocks. Each of Flux's three modulations is 9%, and Wan's embedders 1%.
_LARGE_SHARE = 0.05


def sensitive_layers(model: nn.Module) -> dict[int, str]:
    """Maps the id of each sensitive module to the reason for it."""
    reasons = {}
    for each in outermost_diffusers_models(model):
        sizes: dict[str, int] = collections.Counter()
        for name, parameter in each.named_parameters():
            sizes[_role(name.rpartition(".")[0])] += parameter.numel()
        large, patterns = _LARGE_SHARE * sum(sizes.values()), getattr(each, PRECISION_CRITICAL) or ()
        for name, module in each.named_modules():
            if _FINAL_LAYER.match(name):
                reasons[id(module)] = "final layer"
            elif keeps_float32(each, name):
                reasons[id(module)] = "diffusers keeps it in float32"
            elif sizes[_role(name)] < large and any(re.search(pattern, name) for pattern in patterns):
                reasons[id(module)] = "diffusers marks it as sensitive, and it is small"
    return reasons


def _role(module_name: str) -> str:
    """Returns the part of a layer's name that is the same in every block."""
    return re.sub(r"\.\d+\.", ".", module_name, count=1)


def outermost_diffusers_models(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the diffusers models that lie in no other. A UNet's attentions are models too, but have no final layer."""
    if is_diffusers_class(type(module)) and not is_controlnet_list(type(module).__name__):
        yield module
    else:
        for child in module.children():
            yield from outermost_diffusers_models(child)
