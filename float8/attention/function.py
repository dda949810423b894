"""`scaled_dot_product_attention`, which leaves to torch whatever its operator cannot take."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from float8 import ops
from float8._compat import _torch
from float8.kernels.registry import Explanation
from float8.kernels.sdpa import SDPA, TORCH, mismatch
from float8.reference.sdpa import TILE

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attends as torch's function of this name does, but with both products in eight bits.

    A call that no kernel takes, that needs a gradient or that would not gain gets torch's own result.
    `float8.explain(query, key, value, ...)` says which. On a CPU, a slow reference shows what the rounding costs.
    """
    taken = _operator_arguments(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if isinstance(taken, str):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return ops.attention(*taken)


def explain_attention(*arguments: Any, **options: Any) -> Explanation:
    taken = _operator_arguments(*arguments, **options)
    if isinstance(taken, str):
        return Explanation(TORCH.name, {kernel.name: None if kernel is TORCH else taken for kernel in SDPA.kernels})
    return SDPA.explain(ops.attention_call(*taken))


def _operator_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...] | str:
    """Returns the operator's arguments, or why the call is torch's. A wrong call is too, and so gets torch's error."""
    tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    if not all(_is_plain(tensor) for tensor in tensors) or query.ndim != 4 or key.ndim != 4:
        return "takes plain tensors of [batch, heads, tokens, size]"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "has no gradient, and the call needs one"
    if _torch.is_in_autograd_function():  # A checkpoint runs it again for the gradient, and both runs must agree.
        return "has no gradient, and an autograd function around the call may need one"
    if dropout_p != 0 or not (scale is None or scale > 0):
        return "takes no dropout, and only a positive scale"
    if query.shape[2] < TILE or key.shape[2] < TILE:
        return f"gains nothing on fewer than {TILE} queries or keys"
    if query.shape[1] != key.shape[1] and not enable_gqa:
        return "needs enable_gqa for another number of heads in the key"
    if not all(tensor.dtype in _DTYPES for tensor in tensors[:3]):
        return "takes bfloat16 or float16, and float32 on a CPU"
    if query.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    mask = None if attn_mask is None else _mask_of_all_heads(attn_mask, query)
    if attn_mask is not None and mask is None:
        return "takes a mask only if all heads share it"
    return mismatch(query, key, value, mask, is_causal) or (query, key, value, mask, is_causal, scale)


def _is_plain(tensor: Any) -> bool:
    is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not hasattr(type(tensor), "__tensor_flatten__")  # as a DTensor has


def _mask_of_all_heads(mask: Tensor, query: Tensor) -> Tensor | None:
    """Returns the mask as [batch or 1, queries or 1, keys], with any `expand` of its heads and queries undone."""
    if not 2 <= mask.ndim <= 4:
        return None
    while mask.ndim < 4:
        mask = mask.unsqueeze(0)
    if not _torch.is_exporting():  # An exported program does not check strides, and may get any mask later.
        for dim in (1, 2):
            if mask.stride(dim) == 0 and mask.shape[dim] == query.shape[dim]:
                mask = mask.narrow(dim, 0, 1)
    return mask[:, 0] if mask.shape[1] == 1 else None
