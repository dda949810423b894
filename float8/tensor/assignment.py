"""`w.data = value` takes over a Float8Tensor's storage, and writes anything else to a copy of w."""

from typing import cast

import torch
from torch import Tensor

from float8._compat import _torch
from float8.recipe import DENSE_DTYPES
from float8.tensor.base import STORAGE_ATTRIBUTES, Float8Tensor
from float8.tensor.quantization import quantize
from float8.tensor.strides import strides_of_copy
from float8.tensor.wrapper import FUNCTIONS, handles
from float8.tensor.writes import refuse_if_read_only


@handles(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(w: Float8Tensor, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"a tensor's data has to be a tensor, not {type(value).__name__}")
    if isinstance(value, Float8Tensor):
        # A parameter is detached so that the two count as sharing their memory, and a shard to make it a plain weight.
        new = cast(Float8Tensor, value.detach()) if value._is_param or type(value) is not type(w) else value
    else:
        refuse_if_read_only(w)
        new = _quantized_like(w, value)
    with _torch.DisableTorchFunctionSubclass():
        w.data = new
    w.__class__ = type(new)
    storage = {name: item for name, item in new.__dict__.items() if name in STORAGE_ATTRIBUTES}
    if w._last_plan is not None and new._layout == w._layout:  # as when it is offloaded or loaded
        storage["_last_plan"] = w._last_plan
    fp8_gradients = w._layout.fp8_gradients  # like `requires_grad`, it stays with the tensor and not with its data
    w.__dict__ = w._user_attributes() | storage
    w._set_fp8_gradients(fp8_gradients)


def _quantized_like(w: Float8Tensor, value: Tensor) -> Float8Tensor:
    if value.shape == w.shape and value.dtype in DENSE_DTYPES and not (w.is_meta or value.is_meta):
        with torch.no_grad():
            written: Float8Tensor = w.detach().to(value.device, copy=True).copy_(value)  # type: ignore[assignment]
        return written._with(strides_of_copy(value), dtype=value.dtype)
    input_scale = None if w._input_scale is None else w._input_scale.flatten()
    columns = tuple(value.shape[1:]) if w._layout.columns and value.ndim > 2 else ()
    matrix = value.flatten(1) if columns else w._oriented(value) if value.ndim > 1 else value
    stored = quantize(matrix, w.recipe, input_scale=input_scale)
    return stored._with(strides_of_copy(value), transposed=w._layout.transposed, columns=columns)
