"""One decoding step of a model's own forward, in a form that a CUDA graph can hold.

The step runs on a stand-in: a shallow copy of the model, which shares its weights and whose config names the attention
below. The user's model is never changed. The stand-in's keys, values and masks are sealed, and only that attention can
open them. So a model that does more with them raises, and never runs on a part of its cache.
"""

import contextlib
import contextvars
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import cache_utils, masking_utils

from float8._compat import _torch, _transformers
from float8.attention.modules import turn_off
from float8.generation.refusals import Unsupported

IMPLEMENTATION = "float8_step"
# The mask already holds the first three, and the others only pass through on their way down.
_IGNORED_OPTIONS = ("sliding_window", "position_ids", "is_causal", "use_cache", "logits_to_keep", "return_dict")
_MOST_COMPILED_FORMS = 64  # of layers, over all models and batch sizes

# Takes a layer's index, its query, key and value [batch, heads, size], the mask, sinks, scale and soft cap.
Attend = Callable[..., Tensor]


class _Sealed:
    def __init__(self, content: Any) -> None:
        self.content = content


class _Run:
    """What one forward has done so far. Compiled layers never see it, and so one compiled form serves them all."""

    def __init__(self, attend: Attend) -> None:
        self.attend = attend
        self.masks: list[Tensor] = []
        self.attended_layers = 0


_run: contextvars.ContextVar[_Run] = contextvars.ContextVar("run")


class Step:
    """The inputs of a step, at fixed addresses. `room` is the number of positions that its masks cover."""

    def __init__(self, batch: int, room: int, device: torch.device) -> None:
        self.room = room
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device)
        self.position_ids = torch.zeros_like(self.tokens)
        self.position = self.tokens.new_zeros(())  # in the cache, where padding counts too
        self.attention_mask = self.tokens.new_ones(batch, room, dtype=torch.bool)

    def forward(self, stand_in: Any, cache_name: str, layer_count: int, attend: Attend) -> Tensor:
        """Returns the logits [batch, vocabulary]. Running it twice does no harm."""
        inputs = {"attention_mask": self.attention_mask, "position_ids": self.position_ids, "use_cache": True}
        token = _run.set(run := _Run(attend))
        try:
            output = stand_in(self.tokens, **inputs, **{cache_name: _StepCache(self, layer_count)}, return_dict=True)
        finally:
            _run.reset(token)
        if run.attended_layers != layer_count:
            raise Unsupported(f"the model attends {run.attended_layers} times, but caches {layer_count} layers")
        return output.logits[:, -1]


class _StepLayer(cache_utils.StaticLayer):
    def __init__(self, step: Step) -> None:
        super().__init__(step.room)
        self.cumulative_length, self.is_initialized = step.position, True


class _StepCache(cache_utils.Cache):
    def __init__(self, step: Step, layer_count: int) -> None:
        super().__init__([_StepLayer(step)] * layer_count)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and layer_idx != _run.get().attended_layers:
            raise Unsupported("the model's layers share their keys and values")
        return _Sealed(key_states), _Sealed(value_states)


def _mask(*args: Any, **kwargs: Any) -> _Sealed:
    masks, kwargs = _run.get().masks, kwargs | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    masks.append(masking_utils.sdpa_mask(*args, **kwargs)[:, 0, 0].contiguous())  # type: ignore[index]
    return _Sealed(len(masks) - 1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if option is not None and name not in _IGNORED_OPTIONS and not name.startswith("output_"):
            raise Unsupported(f"the model's attention takes {name}")
    if dropout or query.shape[2] != 1 or not all(type(each) is _Sealed for each in (key, value, attention_mask)):
        raise Unsupported("the model's attention has dropout, or keys or a mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    out = _step_attention(query, key.content, value.content, s_aux, attention_mask.content, scale, softcap)
    return out[:, None], None


@torch.library.custom_op("float8::_step_attention", mutates_args=())
def _step_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: int, scale: float, softcap: float | None
) -> Tensor:
    run = _run.get()
    index, run.attended_layers = run.attended_layers, run.attended_layers + 1
    return run.attend(index, query[:, :, 0], key[:, :, 0], value[:, :, 0], run.masks[mask], sinks, scale, softcap)


@_step_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[-1])


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def stand_in_for(model: nn.Module) -> nn.Module:
    configs: dict[int, Any] = {}

    @functools.cache
    def copy_of(module: nn.Module) -> nn.Module:
        children = {
            name: None if child is None else copy_of(child) for name, child in _torch.own_children(module).items()
        }
        duplicate = _torch.copy_with(module, _torch.own_parameters(module), _torch.own_buffers(module), children)
        turn_off(duplicate)  # A step has an attention of its own.
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            if id(config) not in configs:
                configs[id(config)] = copy.copy(config)
                _transformers.prepare_for_decoding(configs[id(config)], IMPLEMENTATION)
            duplicate.config = configs[id(config)]
        return duplicate

    stand_in = copy_of(model)
    copy_of.cache_clear()  # It refers to itself, and would keep the model alive until the next collection.
    return stand_in


@contextlib.contextmanager
def compiled_layers(stand_in: nn.Module) -> Iterator[None]:
    """Has torch's compiler fuse the norms, rotations and sums between each decoder layer's products."""
    layers = [each for each in stand_in.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
    compiled = torch.compile(_layer_forward, fullgraph=True, dynamic=False)
    for layer in layers:
        layer.forward = functools.partial(compiled, layer)
    try:
        with _torch.recompile_limit(_MOST_COMPILED_FORMS):
            yield
    finally:
        for layer in layers:
            del layer.forward


def _layer_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
