"""All that a CUDA graph of a model's step has fixed. While that stays the same, the graph gives the model's results."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from float8._compat._torch import forward_hooks
from float8.tensor import Float8Tensor

_SCALARS = frozenset({type(None), bool, int, float, str})


def fingerprint(model: nn.Module) -> list[Any]:
    """Describes each module's attributes, such as an adapter's strength, and where and how its tensors are stored.

    The values of tensors are no part of it, since a graph reads those anew. It keeps nothing of the model alive.
    """
    configs: dict[int, Any] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, dict):
            if not value:  # Most are a module's empty tables of hooks, and every call pays for this walk.
                return ()
            return [(key, each if type(each) in _SCALARS else describe(each)) for key, each in value.items()]
        if isinstance(value, list | tuple | set):
            return [each if type(each) in _SCALARS else describe(each) for each in value]
        if type(value) is Float8Tensor:
            return value._layout, describe(value._inner_tensors())
        if isinstance(value, Tensor):
            return value.data_ptr(), value.shape, value.stride(), value.dtype
        if isinstance(value, PreTrainedConfig) and id(value) not in configs:
            configs[id(value)] = None  # It may refer to itself.
            configs[id(value)] = describe(vars(value))
        return type(value), id(value)

    return [
        [describe(vars(module)) for module in model.modules()],
        list(configs.values()),
        describe(forward_hooks(model)),
    ]
