"""Where a case's tensors live: between guard bytes, which show stray writes and turn stray reads into NaN."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

POISON = 0xFF  # NaN in every format but e4m3fnuz
_GUARD_BYTES = 1024
_UNFILLED = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)
_FILLED = (Tensor.new_zeros, Tensor.clone)


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


class Memory(TorchFunctionMode):
    """Places inputs on a device. As a context, it also poisons and guards what a launcher allocates."""

    def __init__(self, device: torch.device, has_guards: bool = False) -> None:
        super().__init__()
        self.device = device
        self._margin = _GUARD_BYTES if has_guards else 0
        self._must_stay: list[tuple[str, Tensor, Tensor]] = []

    def place(self, tensor: Tensor, layout: str = "plain", zero_rows: int = 0) -> Tensor:
        """Gives a copy in the layout, or else a plain one that follows so many rows of zeros.

        "padded" has gaps that keep it aligned, "odd" has gaps that do not, and "transposed" is column-major.
        "padded_transposed" is column-major with aligned columns, and may be a stack of matrices.
        """
        if zero_rows:
            whole = as_integers(tensor).new_zeros(zero_rows + len(tensor), *tensor.shape[1:], device=self.device)
            whole[zero_rows:] = as_integers(tensor)
            return whole.view(tensor.dtype)
        strides, offset = tensor.contiguous().stride(), {"padded": 16, "odd": 3}.get(layout, 0)
        if layout == "padded_transposed":
            column_stride = tensor.shape[-2] // 16 * 16 + 16
            strides = (column_stride * tensor.shape[-1], 1, column_stride)[-tensor.ndim :]
        elif tensor.ndim == 2 and layout != "plain":
            strides = (1, len(tensor)) if layout == "transposed" else (tensor.shape[1] + 3 * offset, 1)
        arena, placed = self._poisoned(tensor, strides, offset, self.device)
        as_integers(placed).copy_(as_integers(tensor))
        if self._margin:
            self._must_stay.append((f"an input {list(tensor.shape)} or its guard bytes", arena, arena.clone()))
        return placed

    def damage(self) -> str | None:
        return next((name for name, now, before in self._must_stay if not torch.equal(now, before)), None)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self._margin or func not in _UNFILLED + _FILLED or not result.numel():
            return result
        arena, guarded = self._poisoned(result, result.stride(), 0, result.device)
        for side, guard in ("before", arena[: self._margin]), ("after", arena[-self._margin :]):
            self._must_stay.append((f"the guard bytes {side} an output {list(result.shape)}", guard, guard.clone()))
        if func in _FILLED:
            as_integers(guarded).copy_(as_integers(result))
        return guarded

    def _poisoned(self, like: Tensor, strides: tuple, offset: int, device: torch.device) -> tuple[Tensor, Tensor]:
        span = offset + 1 + sum((size - 1) * stride for size, stride in zip(like.shape, strides, strict=True))
        arena = torch.full((span * like.itemsize + 2 * self._margin,), POISON, dtype=torch.uint8, device=device)
        return arena, arena.view(like.dtype).as_strided(like.shape, strides, self._margin // like.itemsize + offset)
