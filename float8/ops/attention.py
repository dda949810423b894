"""The operator of attention in eight bits. Its result follows the layout of its query."""

import torch
from torch import Tensor

from float8._compat import _torch
from float8.kernels.sdpa import SDPA
from float8.kernels.sdpa.problem import Sdpa
from float8.ops.library import operator
from float8.reference.sdpa import empty_result


def attention_call(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Sdpa:
    return Sdpa(query, key, value, mask, is_causal, query.shape[-1] ** -0.5 if scale is None else scale)


@operator(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale) -> Tensor",
    lambda query, *others: empty_result(query),
    tags=[torch.Tag.needs_exact_strides],
)
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    with _torch.DisableAutocast():
        return SDPA(attention_call(query, key, value, mask, is_causal, scale))
