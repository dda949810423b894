"""What the package's tensor subclasses share: how an op finds its handler, and how torch.compile caches them."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from float8._compat import _torch
from float8.recipe import DENSE_DTYPES
from float8.tensor.null_storage import NO_MEMORY, guard_storage
from float8.tensor.redispatch import is_composite, keys_enabled, run_composite
from float8.tensor.strides import Strides, strides_of_copy

Handler = Callable[..., Any]

# A handler takes the op's own arguments. It may return NotImplemented, and the op then goes the default way.
FUNCTIONS: dict[Any, Handler] = {}  # torch functions, above autograd
OPERATORS: dict[Any, Handler] = {}  # ops below it, or their names, for those that may not exist yet
# The default ways, under "read", "view", "write" and "collective". These take the op and then its arguments.
DEFAULTS: dict[str, Handler] = {}
# What `float8.compile` does in a trace: under "weight" on meeting one, and under "linear" for a product.
TRACING: dict[str, Handler] = {}


def handles(table: dict[Any, Handler], *keys: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return register


def _source_fingerprint() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


# torch.compile's disk cache knows nothing of the handlers that it traced through, but it lets a subclass add to
# its key. With this in it, an upgrade of the package is not served an old graph.
FINGERPRINT = _source_fingerprint()


def is_tracing() -> bool:
    """Tells whether a compiler is tracing.

    In torch 2.11, `is_compiling` is false once Dynamo has handed its graph on.
    """
    return torch.compiler.is_compiling() or _torch.TracingContext.try_get() is not None


def views_tracked() -> Any:
    """Views of inner tensors that are made under this share their version, so autograd notices a write through one."""
    return contextlib.nullcontext() if is_tracing() else keys_enabled([_torch.DispatchKey.ADInplaceOrView])


@functools.cache
def _kind_of(op: Any) -> str:
    if is_composite(op):
        return "composite"
    if op.namespace == "c10d":
        return "collective"
    return "write" if _torch.schema_of(op).is_mutable else "view" if op.is_view else "read"


class Wrapper(Tensor):
    """A tensor whose values are fp8 data times scales. It has no memory of its own."""

    __torch_function__: Any = _torch.disabled_torch_function
    _operators: ClassVar[dict[Any, Handler]] = OPERATORS

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a plain, contiguous tensor of these values, in `dtype` or else in this tensor's own.

        It has derivatives.
        """
        may_need_derivative = (torch.is_grad_enabled() and self.requires_grad) or _torch.may_transform()
        if may_need_derivative and not _torch.is_below_autograd() and (dtype := dtype or self.dtype) in DENSE_DTYPES:
            return torch.empty(self.shape, dtype=dtype, device=self.device).copy_(self.to(dtype))
        return self._values(dtype).contiguous()

    def _values(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a plain tensor, with whatever strides cost the least."""
        raise NotImplementedError

    def _dense_twin(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a plain tensor, with the strides of this one's clone."""
        values, strides = self._values(dtype), strides_of_copy(self)
        if strides is None:
            return values.contiguous()
        return values if values.stride() == strides else values.new_empty_strided(values.shape, strides).copy_(values)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs, kind = kwargs or {}, _kind_of(op)
        # A view has to be an inference tensor exactly if its base is one.
        if kind == "view" and args[0].is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(args[0].is_inference()), _torch.BelowADInplaceOrView():
                return cls.__torch_dispatch__(op, types, args, kwargs)
        with _torch.DisableTorchFunctionSubclass():
            handler = cls._operators.get(op) or cls._operators.get(op.name())
            if handler and (result := handler(*args, **kwargs)) is not NotImplemented:
                return result
            if kind == "composite":
                return run_composite(op, *args, **kwargs)
            return DEFAULTS[kind](op, *args, **kwargs)

    def _stable_hash_for_caching(self) -> str:
        return hashlib.sha256(repr([*_describe_for_caching(self)]).encode()).hexdigest()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # torch 2.11 does not ask for the hash above. It hashes the tensor's pickle instead.
        reduced = self._reduce(protocol)
        return (_rebuild_ignoring, (*reduced, self._stable_hash_for_caching())) if is_tracing() else reduced

    def _reduce(self, protocol: Any) -> Any:
        raise NotImplementedError

    def data_ptr(self) -> int:
        return 0  # as for a meta tensor; libraries ask every parameter

    def storage(self) -> Any:
        raise RuntimeError(NO_MEMORY)  # safetensors ends up here, and with it every library's save_pretrained

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a Float8Tensor has no dense memory to share; pass its dequantize()")

    @property
    def __cuda_array_interface__(self) -> Any:
        raise AttributeError("a Float8Tensor has no dense memory to share; pass its dequantize()")

    def __setitem__(self, index: Any, value: Any) -> None:
        indices = index if isinstance(index, tuple) else (index,)
        is_view = all(type(each) is int or each is ... or each is None for each in indices)
        if is_view and isinstance(value, Tensor) and value.ndim == 0:
            self[index].copy_(value)  # torch 2.16 would copy one element straight to memory, without asking a subclass.
        else:
            super().__setitem__(index, value)

    def apply_(self, function: Callable[[float], float]) -> Tensor:
        return self.copy_(self.dequantize().apply_(function))

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.ndim == 0 else super().__format__(specification)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # a write would land on the copy
        return array


def make_wrapper(cls: type, shape: Any, strides: Strides, dtype: torch.dtype, device: torch.device) -> Any:
    tensor: Any = _torch.make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
    if not is_tracing():
        guard_storage(tensor)
    return tensor


def _rebuild_ignoring(rebuild: Callable[..., Tensor], arguments: tuple, cache_key: str) -> Tensor:
    return rebuild(*arguments)


def _describe_for_caching(tensor: Any) -> Iterator[Any]:
    yield tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_inference()
    if isinstance(tensor, Wrapper):
        names, metadata = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
        yield names, metadata
        for name in names:
            yield from _describe_for_caching(getattr(tensor, name))
