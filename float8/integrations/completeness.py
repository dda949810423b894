"""transformers only logs the keys that it could not match, and returns a model with random weights. This raises."""

import re
from collections.abc import Collection
from typing import Any

from float8._compat._torch import own_children
from float8._compat._transformers import IGNORED_KEYS, OPTIONAL_KEYS
from float8.metadata import CheckpointError, mismatch
from float8.model.heads import output_heads

_PREDICTION = re.compile(r"(^|[._])(mtp|nextn)([._]|$)")  # multi-token prediction, which transformers' models lack
_SELDOM_SAVED = {"pooler", "mask_token", "masked_spec_embed"}  # in the body, but only for some tasks or for training
_OTHER_HEADS = ("perceiver.decoder.", "fc.")  # Perceiver's lies in its body, and HGNet's body has no prefix.
_LAYER = re.compile(r"(?P<stack>.+?)\.(?P<index>\d+)\.")


def check_complete(model: Any, missing: Collection[str], unused: Collection[str], saved: dict, source: Any) -> None:
    """Takes the model's tensors that were not loaded, the fp8 weights that went nowhere, and the stored config.json."""
    is_other_task = not {cls.__name__ for cls in type(model).__mro__} & {*(saved.get("architectures") or ())}
    state, modules, heads = model.state_dict(), dict(model.named_modules()), output_heads(model)
    saved_text = saved.get("text_config") or saved
    has_other_layers = any(value and _PREDICTION.search(key) for key, value in saved_text.items())
    if (depth := saved_text.get("num_hidden_layers")) is not None:
        has_other_layers |= depth != getattr(model.config.get_text_config(), "num_hidden_layers", depth)

    def may_be_new(name: str) -> bool:
        is_head = model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")
        is_head |= id(modules.get(name.rpartition(".")[0])) in heads  # Some classes give their body no prefix.
        is_head |= name.startswith(_OTHER_HEADS)
        is_optional = _matches(model, OPTIONAL_KEYS, name) or not _SELDOM_SAVED.isdisjoint(name.split("."))
        return is_optional or (is_head and is_other_task) or not state[name].is_floating_point()

    def may_be_left(name: str) -> bool:
        if _matches(model, IGNORED_KEYS, name) or _PREDICTION.search(name):
            return True
        layer = _LAYER.match(name)
        stack = layer and modules.get(layer["stack"], modules.get(f"{model.base_model_prefix}.{layer['stack']}"))
        if layer is None or stack is None:  # another task's head, or a tower that this task does without
            return is_other_task
        return has_other_layers and int(layer["index"]) >= len(own_children(stack))

    lacking = [name for name in state if name in missing and not may_be_new(name)]
    extra = sorted(name for name in unused if not may_be_left(name))
    if problem := mismatch(lacking, extra, "the fp8 weights "):
        advice = "If it was saved from another class, pass model_class. For a wrapper, build that and use float8.load_"
        raise CheckpointError(f"it does not fit a {type(model).__name__}: {problem}. {advice}", source)


def _matches(model: Any, attribute: str, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in getattr(model, attribute) or ())
