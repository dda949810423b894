"""Views that have no fp8 form, such as `w[3]` or `w.view(-1)`.

A dequantized copy would read the same, but a write to it would be lost without an error. So these stay attached to
their base: they dequantize when they are read, and writes go back into the fp8 data.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8._compat import _torch
from float8.tensor.base import Float8Tensor
from float8.tensor.scratch import RUNNING_FUNCTION
from float8.tensor.strides import Strides, on_meta
from float8.tensor.wrapper import DEFAULTS, FINGERPRINT, Wrapper, handles, is_tracing, make_wrapper

aten = torch.ops.aten


class ViewOp(NamedTuple):
    name: str
    overload: str
    args: tuple  # those after the tensor
    kwargs: tuple
    output: int | None  # which of its results this is, if it has several


class DenseView(Wrapper):
    _source: Float8Tensor
    _steps: tuple[ViewOp, ...]
    _is_for_bucket = False  # whether torch's C++ has flattened the source, as for DDP, and this still shows all of it

    def __new__(
        cls, source: Float8Tensor, steps: tuple[ViewOp, ...], shape: Any, strides: Strides, dtype: torch.dtype
    ) -> "DenseView":
        view = make_wrapper(cls, shape, strides, dtype, source.device)
        view._source, view._steps = source, steps
        return view

    def __init__(self, *args: Any) -> None:
        pass

    def _values(self, dtype: torch.dtype | None = None) -> Tensor:
        if self._reinterprets_bits:
            return self._replay(self._source.dequantize()).to(dtype or self.dtype)
        return self._replay(self._source.dequantize(dtype))

    def share_memory_(self) -> "DenseView":
        self._source.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._source.is_shared()

    @property
    def _reinterprets_bits(self) -> bool:
        return any((step.name, step.overload) == ("view", "dtype") for step in self._steps)

    def _replay(self, dense: Tensor) -> Tensor:
        """Returns this view of a plain tensor that has the source's shape."""
        for name, overload, args, kwargs, output in self._steps:
            # Any shape is a view of a contiguous tensor, and as_strided counts from the start of the storage.
            dense = dense.clone(memory_format=torch.contiguous_format) if name == "as_strided" else dense.contiguous()
            result = getattr(getattr(aten, name), overload)(dense, *args, **dict(kwargs))
            dense = result if output is None else result[output]
        return dense.contiguous()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_source"], (self._steps, self.dtype, FINGERPRINT)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], metadata: Any, size: Any, stride: Any) -> "DenseView":
        return DenseView(inner["_source"], metadata[0], size, stride, metadata[1])

    def _reduce(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.dequantize()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DenseView({self._source!r})" if is_tracing() else repr(self.dequantize())


def weight_from_bucket(tensor: Tensor, shape: torch.Size) -> Float8Tensor | None:
    """Returns the fp8 weight of this shape that DDP has flattened into `tensor`, if there is one."""
    if isinstance(tensor, DenseView) and tensor._is_for_bucket and tensor._source.shape == shape:
        return tensor._source
    return None


@handles(DEFAULTS, "view")
def dense_view(op: Any, tensor: Float8Tensor | DenseView, *args: Any, **kwargs: Any) -> Any:
    source, steps = (tensor._source, tensor._steps) if isinstance(tensor, DenseView) else (tensor._with(), ())
    # A wrapper takes any shape, even one that a dense tensor's strides would not allow.
    shapes = on_meta(Tensor.reshape if op is aten.view.default else op, tensor, *args, **kwargs)
    frozen_args = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)

    def view(result: Tensor, output: int | None) -> DenseView:
        step = ViewOp(op.overloadpacket.__name__, _torch.overload_name(op), frozen_args, tuple(kwargs.items()), output)
        made = DenseView(source, (*steps, step), result.shape, result.stride(), result.dtype)
        if op in (aten.view.default, aten.slice.Tensor) and not is_tracing() and result.numel() == tensor.numel():
            is_flattened_by_torch = result.ndim == 1 and RUNNING_FUNCTION.get() is None
            made._is_for_bucket = tensor._is_for_bucket if isinstance(tensor, DenseView) else is_flattened_by_torch
        return made

    return view(shapes, None) if isinstance(shapes, Tensor) else [view(part, i) for i, part in enumerate(shapes)]
