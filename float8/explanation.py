"""`explain`, for a product or for attention."""

from typing import Any

from torch import Tensor

from float8 import tensor
from float8.attention import explain_attention
from float8.kernels.registry import Explanation


def explain(x: Tensor, w: Tensor, *others: Any, **options: Any) -> Explanation:
    """Says which kernel a call takes, and why not the others. Print the result.

    It takes the arguments of `F.linear` with an fp8 weight, or those of `scaled_dot_product_attention`.
    """
    is_attention = isinstance(w, Tensor) and not isinstance(w, tensor.Float8Tensor) and w.ndim > 2
    if is_attention and (others or "value" in options):
        return explain_attention(x, w, *others, **options)
    return tensor.explain(x, w, *others, **options)  # type: ignore[arg-type]
