"""The Float8Tensor class: what it stores, and how it is taken apart and rebuilt."""

import copy
import dataclasses
import functools
import hashlib
import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from float8 import ops
from float8._compat import _torch
from float8._compat._torch import is_fake
from float8.recipe import DENSE_DTYPES, FORMATS, Block, Recipe, block_of, granularity_of, grid_shape
from float8.tensor.block_slicing import Span, as_slice, indices, refined_size, regrid
from float8.tensor.scratch import RUNNING_FUNCTION
from float8.tensor.strides import Strides
from float8.tensor.wrapper import FINGERPRINT, FUNCTIONS, TRACING, Wrapper, is_tracing, make_wrapper, views_tracked

UNCUT = (None, None)


class Layout(NamedTuple):
    """How the stored matrices [..., N, K] appear to the user.

    Only whole blocks are ever stored. A slice through a block keeps the blocks around it and a window into them, so
    that it shares both data and scales with its base, and a write to either shows in the other.
    """

    recipe: Recipe
    dtype: torch.dtype
    transposed: bool = False
    window: tuple[Span, Span] = UNCUT
    columns: tuple[int, ...] = ()  # for a convolution's weight: the dimensions that K appears as
    fp8_gradients: bool = False  # `set_gradients` sets it. It belongs to a run, so no file or pickle holds it

    def __deepcopy__(self, memo: dict) -> "Layout":
        return self  # Dynamo compares it with a copy on each call, which is quick only if they are one object


class Float8Tensor(Wrapper):
    """A weight [N, K], or stacked experts [E, N, K], stored as fp8 data and a grid of scales that multiply it.

    `float8.quantize` makes one from a dense tensor. The constructor takes data that is already fp8.

    Args:
        qdata: fp8 data of `recipe.dtype`. A convolution's [out, in, *kernel] counts as a matrix [out, in * kernel].
        scale: float32 [..., ceil(N / block rows), ceil(K / block columns)].
        dtype: the dtype that the tensor appears to have.
        input_scale: for static activations, float32 with one element, or one for each expert.
    """

    _qdata: Tensor
    _scale: Tensor
    _input_scale: Tensor | None  # [..., 1, 1]
    _layout: Layout
    _inner_names = ("_qdata", "_scale", "_input_scale")
    _is_param = False  # nn.Parameter sets it
    _last_plan: Any = None  # kept by last_plan.py, since a layer usually meets the same shape again

    def __new__(
        cls,
        qdata: Tensor,
        scale: Tensor | None = None,
        recipe: Recipe = Recipe(),  # noqa: B008
        dtype: torch.dtype = torch.bfloat16,
        input_scale: Tensor | None = None,
        *,
        requires_grad: bool | None = None,
    ) -> "Float8Tensor":
        if scale is None and requires_grad is not None and qdata.dtype in DENSE_DTYPES:
            # accelerate moves a parameter with `type(parameter)(moved, requires_grad=...)`.
            return torch.nn.Parameter(qdata, requires_grad)  # type: ignore[return-value]
        if scale is None or requires_grad:
            raise TypeError("Float8Tensor takes fp8 data and its scales; float8.quantize takes a dense tensor")
        columns = tuple(qdata.shape[1:]) if qdata.ndim > scale.ndim == 2 else ()
        qdata = qdata.flatten(1) if columns else qdata
        _check_parts(qdata, scale, recipe, dtype, input_scale)
        if input_scale is not None:
            experts = qdata.shape[:-2]
            input_scale = input_scale.reshape(experts) if input_scale.numel() > 1 else input_scale.reshape(())
            input_scale = input_scale[..., None, None].expand(*experts, 1, 1).clone()
        tensor = wrap(qdata, scale, input_scale, Layout(recipe, dtype, columns=columns))
        if is_fake(qdata):
            # Of a tensor made inside a graph, Dynamo can read only the attributes that __tensor_flatten__ names.
            tensor._inner_names = ("qdata", "scale", "_input_scale")
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def qdata(self) -> Tensor:
        """The fp8 data, in this tensor's shape."""
        return self._as_seen(self._qdata)

    @property
    def scale(self) -> Tensor:
        """The float32 grid of scales. It is transposed whenever this tensor is."""
        return self._oriented(self._regridded(self._block))

    @property
    def input_scale(self) -> Tensor | None:
        """The scale of static activations: a scalar, or one for each expert."""
        return None if self._input_scale is None else self._input_scale[..., 0, 0]

    @property
    def recipe(self) -> Recipe:
        """The recipe, which a transposed tensor keeps. A slice through blocks has finer ones."""
        return self._recipe_with(self._block)

    def _values(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = self._layout.dtype if dtype is None else dtype
        require_dense_dtype(dtype)
        block = self._block
        dense = ops.dequantize(self._shown(self._qdata), self._regridded(block), *block, dtype)
        return self._unflattened(self._oriented(dense))

    def data_ptr(self) -> int:
        """Libraries find ties by it. The high bit makes it no address, so nothing can read the bytes as dense."""
        address = 0 if is_fake(self._qdata) else self.qdata.data_ptr()
        return address and address | 1 << 62

    def element_size(self) -> int:
        """Libraries add up a model's memory by it. That leaves out the scales."""
        return 1

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of the data and the scales. ComfyUI plans its offloading by it."""
        scales = math.prod(grid_shape(self._shown(self._qdata).shape, self._block))
        input_scales = 0 if self._input_scale is None else self._input_scale.numel()
        return self.numel() + torch.float32.itemsize * (scales + input_scales)

    @property
    def itemsize(self) -> int:  # type: ignore[override]
        return self.element_size()

    def share_memory_(self) -> "Float8Tensor":
        for part in self._inner_tensors():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._inner_tensors())

    @functools.cached_property
    def _description(self) -> str:
        """A digest of all that a compiled graph assumes of this weight."""
        parts = [(part.shape, part.stride(), part.device) for part in self._inner_tensors()]
        return sys.intern(hashlib.sha256(repr((self._layout, parts)).encode()).hexdigest()[:32])  # compares at once

    @property
    def _block(self) -> Block:
        """The block of what the window shows, in the stored orientation."""
        (rows, columns), block = self._layout.window, block_of(self._layout.recipe)
        return refined_size(rows, block[0]), refined_size(columns, block[1])

    def _recipe_with(self, block: Block, shape: Any = None) -> Recipe:
        recipe = self._layout.recipe
        if block == block_of(recipe):
            return recipe
        return dataclasses.replace(recipe, granularity=granularity_of(block, shape or self._shown(self._qdata).shape))

    def _shown(self, stored: Tensor) -> Tensor:
        rows, columns = self._layout.window
        return stored if rows is None and columns is None else stored[..., as_slice(rows), as_slice(columns)]

    def _oriented(self, stored: Tensor) -> Tensor:
        return stored.mT if self._layout.transposed else stored

    def _unflattened(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(-1, self._layout.columns) if self._layout.columns else matrix

    def _as_seen(self, stored: Tensor) -> Tensor:
        return self._unflattened(self._oriented(self._shown(stored)))

    def _regridded(self, block: Block) -> Tensor:
        """Returns the scales of what the window shows, for blocks that are no coarser than `_block`."""
        scale, stored_block = self._scale, block_of(self._layout.recipe)
        for dim in (-2, -1):
            if block[dim] != stored_block[dim]:
                shown = indices(self._layout.window[dim], self._qdata.shape[dim])
                scale = regrid(scale, dim, shown, stored_block[dim], block[dim])
        return scale

    def _map(self, function: Callable[[Tensor], Tensor], strides: Strides = None, **layout: Any) -> "Float8Tensor":
        """Applies `function` to each inner tensor. It sees the data as uint8, which every device can move around."""
        with views_tracked():
            qdata = function(self._qdata.view(torch.uint8)).view(self._qdata.dtype)
            scale, input_scale = (
                function(self._scale),
                None if self._input_scale is None else function(self._input_scale),
            )
        return wrap(qdata, scale, input_scale, self._layout._replace(**layout), strides=strides)

    def _with(self, strides: Strides = None, **layout: Any) -> "Float8Tensor":
        return wrap(self._qdata, self._scale, self._input_scale, self._layout._replace(**layout), strides=strides)

    def _set_fp8_gradients(self, is_on: bool) -> None:
        if is_on != self._layout.fp8_gradients:
            self._layout = self._layout._replace(fp8_gradients=is_on)
            self.__dict__.pop("_description", None)

    def _without_window(self) -> "Float8Tensor":
        """Returns the same values, holding only what they need.

        Its scales may be copies, so it must not be written to.
        """
        if self._layout.window == UNCUT:
            return self
        layout = self._layout._replace(recipe=self.recipe, window=UNCUT)
        return wrap(self._shown(self._qdata), self._regridded(self._block), self._input_scale, layout)

    def _inner_tensors(self) -> list[Tensor]:
        return [self._qdata, self._scale] + ([] if self._input_scale is None else [self._input_scale])

    @classmethod
    @_torch.never_a_compiled_frame
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function in FUNCTIONS:
            result = FUNCTIONS[function](*args, **kwargs)
            if result is not NotImplemented:
                return result
        outer = RUNNING_FUNCTION.set(function)
        try:
            with _torch.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        finally:
            RUNNING_FUNCTION.reset(outer)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Layout, str]]:
        return [*self._inner_names[: 2 if self._input_scale is None else 3]], (self._layout, FINGERPRINT)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], metadata: Any, size: Any, stride: Any) -> "Float8Tensor":
        if is_tracing():  # this is how Dynamo meets a weight
            TRACING["weight"]()
        parts = {name.lstrip("_"): tensor for name, tensor in inner.items()}
        return wrap(parts["qdata"], parts["scale"], parts.get("input_scale"), metadata[0], size, stride)

    def __deepcopy__(self, memo: dict) -> "Float8Tensor":
        duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        memo[id(self)] = duplicate
        duplicate.__dict__.update(copy.deepcopy(self._user_attributes(), memo))
        return duplicate  # type: ignore[return-value]

    def _reduce(self, protocol: Any) -> tuple:
        whole: Any = self if self._layout.window == UNCUT else self.detach().clone()
        recipe = whole._layout.recipe
        fields = {
            "recipe": {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)},
            "codes": self._unflattened(whole._qdata.view(torch.uint8)),  # fp8 tensors do not survive pickle
            "scale": whole._scale,
            "input_scale": self._input_scale,
            "dtype": self._layout.dtype,
            "transposed": self._layout.transposed,
            "is_parameter": isinstance(self, torch.nn.Parameter),
            "requires_grad": self.requires_grad,
        }
        return _rebuild, (PICKLE_VERSION, fields)

    def _user_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in STORAGE_ATTRIBUTES}

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        recipe = self.recipe
        details = [f"shape={list(self.shape)}", f"dtype={self.dtype}", f"device='{self.device}'"]
        details += [FORMATS[recipe.dtype].name, f"granularity={recipe.granularity!r}"]
        details += [f"activations={recipe.activations!r}"] + ["transposed"] * self._layout.transposed
        return f"Float8Tensor({', '.join(details)})"


class Float8ConvWeight(Float8Tensor):
    """A Float8Tensor with `columns` in its layout. The handlers for matrices must not see it, so it has its own."""

    _operators: ClassVar[dict[Any, Any]] = {}


# The last two follow from the others, and exist only once something has needed them.
STORAGE_ATTRIBUTES = ("_qdata", "_scale", "_input_scale", "_layout", "_description", "_last_plan")


def wrap(
    qdata: Tensor, scale: Tensor, input_scale: Tensor | None, layout: Layout, shape: Any = None, strides: Strides = None
) -> Float8Tensor:
    """Returns a Float8Tensor of parts that are known to fit each other."""
    if layout.columns:
        shape = (qdata.shape[0], *layout.columns)
    elif shape is None:
        *experts, rows, columns = qdata.shape
        row_span, column_span = layout.window
        rows = rows if row_span is None else len(row_span)
        columns = columns if column_span is None else len(column_span)
        shape = (*experts, columns, rows) if layout.transposed else (*experts, rows, columns)
    tensor = make_wrapper(
        Float8ConvWeight if layout.columns else Float8Tensor, shape, strides, layout.dtype, qdata.device
    )
    tensor._qdata, tensor._scale, tensor._input_scale, tensor._layout = qdata, scale, input_scale, layout
    return tensor


def require_dense_dtype(dtype: torch.dtype) -> None:
    if dtype not in DENSE_DTYPES:
        raise TypeError(f"expected bfloat16, float16, float32 or float64, not {dtype}")


def _check_parts(qdata: Tensor, scale: Tensor, recipe: Recipe, dtype: torch.dtype, input_scale: Tensor | None) -> None:
    require_dense_dtype(dtype)
    if qdata.dtype != recipe.dtype or qdata.ndim < 2:
        raise ValueError(f"qdata must be [..., N, K] of {recipe.dtype}, but is {list(qdata.shape)} of {qdata.dtype}")
    ops.check_scale(qdata, scale, block_of(recipe))
    if (input_scale is not None) != (recipe.activations == "static"):
        raise ValueError("activations='static' needs an input_scale, and no other mode takes one")
    if input_scale is not None:
        fits = input_scale.numel() in (1, qdata.shape[:-2].numel())
        if not fits or input_scale.dtype != torch.float32 or input_scale.device != qdata.device:
            raise ValueError(f"input_scale must be float32 on {qdata.device}, with one element or one for each expert")


PICKLE_VERSION = 1


def _rebuild(version: int, fields: dict[str, Any]) -> Float8Tensor:
    """Rebuilds a pickled tensor. Stored pickles call this as `float8._rebuild`, wherever it lives."""
    if version != PICKLE_VERSION:
        raise RuntimeError(
            f"this Float8Tensor was pickled in version {version} of the format, and this release of float8 reads "
            f"up to version {PICKLE_VERSION}: upgrade float8"
        )
    recipe = Recipe(**fields["recipe"])
    qdata = fields["codes"].view(recipe.dtype)
    tensor = Float8Tensor(qdata, fields["scale"], recipe, fields["dtype"], fields["input_scale"])
    tensor = tensor._with(transposed=fields["transposed"])
    tensor.requires_grad_(fields["requires_grad"])
    if fields["is_parameter"]:
        tensor._is_param = True  # type: ignore[attr-defined]
    return tensor


_rebuild.__module__ = "float8"
torch.serialization.add_safe_globals([_rebuild])
