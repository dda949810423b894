"""The calls and models that `generate` leaves to transformers. Each is found before anything has run or changed."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from float8._compat._torch import forward_hooks
from float8._compat._transformers import GENERATION_METHODS, uses_attention_interface
from float8.tensor import Float8Tensor

DEVICE_TYPE = "cuda"
# transformers gives these to its own loops only.
_OPTIONS_OF_OTHER_LOOPS = ("assistant_model", "assistant_tokenizer", "custom_generate", "synced_gpus")
_SETTINGS_OF_OTHER_LOOPS = ("output_attentions", "output_hidden_states", "token_healing")
_TEXT_INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep")
# These libraries' hooks do nothing in a step that a graph could miss.
_TRUSTED_HOOKS = ("float8.", "transformers.")


class Unsupported(Exception):
    """The call cannot take the fast way, for the reason given."""


def setting(model: Any, options: dict[str, Any], name: str) -> Any:
    """Returns a field of the generation config as transformers will find it."""
    if name in options:
        return options[name]
    given = getattr(options.get("generation_config"), name, None)
    return getattr(getattr(model, "generation_config", None), name, None) if given is None else given


def refuse_options(model: Any, options: dict[str, Any]) -> None:
    """Takes the user's own arguments, and the model that they passed, which may be PEFT's wrapper."""
    used = [name for name in _OPTIONS_OF_OTHER_LOOPS if options.get(name) not in (None, False)]
    used += [name for name in _SETTINGS_OF_OTHER_LOOPS if setting(model, options, name)]
    if used:
        raise Unsupported(f"the call has {used[0]}")
    if (cache := setting(model, options, "cache_implementation")) in ("paged", "quantized", "offloaded_static"):
        raise Unsupported(f"the call asks for a cache that is {cache}")
    devices = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if [device.type for device in devices] != [DEVICE_TYPE]:
        raise Unsupported(f"the model is on {' and '.join(sorted(map(str, devices)))}, and not on one CUDA GPU")
    if torch.is_autocast_enabled(DEVICE_TYPE):
        raise Unsupported("autocast is on")
    for part in model.modules():
        if hasattr(type(part), "can_generate") and part.config.is_encoder_decoder:
            raise Unsupported("the model has an encoder")
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(inner.generate, "__qualname__", "") != "GenerationMixin.generate":
        raise Unsupported("the model has a generate of its own")


def refuse_call(model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any], cache: Any) -> None:
    """Takes what transformers has prepared for its loop."""
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise Unsupported(f"the call asks for {mode.replace('_', ' ')}")
    given = [name for name, value in inputs.items() if isinstance(value, Tensor) or value]
    if others := [name for name in given if name not in _TEXT_INPUTS]:
        raise Unsupported(f"the call has {others[0]}")
    if input_ids.device != model.device:
        raise Unsupported(f"the tokens are on {input_ids.device}, and the model is on {model.device}")
    if inputs.get("position_ids") is None or inputs["position_ids"].ndim != 2:
        raise Unsupported("the model does not take one position for each token")
    if cache is not None and (mask := inputs.get("attention_mask")) is not None:
        cached, length = cache.get_seq_length(), input_ids.shape[1]
        if mask.shape[1] <= cached or mask.shape[1] not in (length, cached + length):
            raise Unsupported("the mask does not cover the cached tokens and the new ones")


def refuse_model(model: Any) -> None:
    from transformers import GenerationMixin

    for name in GENERATION_METHODS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            raise Unsupported(f"the model has a {name} of its own")
    if not uses_attention_interface(model):
        raise Unsupported("the model has an attention of its own")
    for name, module in model.named_modules():
        has_own_hook = any(
            not getattr(hook, "__module__", "").startswith(_TRUSTED_HOOKS) for hook in forward_hooks(module)
        )
        if has_own_hook or "forward" in vars(module):
            raise Unsupported(f"{name or 'the model'} has a hook, which a CUDA graph would not call")
    for name, parameter in model.named_parameters():
        if type(parameter) not in (Tensor, nn.Parameter, Float8Tensor):
            raise Unsupported(f"{name} is a {type(parameter).__name__}")
