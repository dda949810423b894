"""`w.data = value` takes over a Float8Tensor's storage, and quantizes anything else with w's recipe."""

from torch import Tensor

from float8 import _torch
from float8.tensor.base import STORAGE_ATTRIBUTES, Float8Tensor
from float8.tensor.quantization import quantize
from float8.tensor.small_updates import small_update
from float8.tensor.strides import strides_of_copy
from float8.tensor.wrapper import FUNCTIONS, handles


@handles(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(w: Float8Tensor, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"a tensor's data has to be a tensor, not {type(value).__name__}")
    if not isinstance(value, Float8Tensor):
        value = _quantized_like(w, value)
    with _torch.DisableTorchFunctionSubclass():
        w.data = value
    w.__class__ = type(value)
    storage = {name: item for name, item in value.__dict__.items() if name in STORAGE_ATTRIBUTES}
    if w._last_product is not None and value._layout == w._layout:  # as when it is offloaded or loaded
        storage["_last_product"] = w._last_product
    w.__dict__ = w._user_attributes() | storage


def _quantized_like(w: Float8Tensor, value: Tensor) -> Float8Tensor:
    if (update := small_update(w, value)) is not None:
        updated: Float8Tensor = w.detach().clone().add_(update)  # type: ignore[assignment]
        return updated._with(strides_of_copy(value), dtype=value.dtype)
    input_scale = None if w._input_scale is None else w._input_scale.flatten()
    columns = tuple(value.shape[1:]) if w._layout.columns and value.ndim > 2 else ()
    matrix = value.flatten(1) if columns else w._oriented(value) if value.ndim > 1 else value
    stored = quantize(matrix, w.recipe, input_scale=input_scale)
    return stored._with(strides_of_copy(value), transposed=w._layout.transposed, columns=columns)
