"""Float8Tensor, and its handlers by topic. Importing a topic registers its handlers."""

from float8.tensor import (  # noqa: F401
    as_strided,
    assignment,
    buckets,
    collectives,
    conv_weights,
    copies,
    experts,
    fused_optimizers,
    loading,
    matmul,
    reads,
    sharding,
    views,
    writes,
)
from float8.tensor.base import Float8Tensor
from float8.tensor.matmul import explain
from float8.tensor.quantization import quantize, stochastic_round

__all__ = ["Float8Tensor", "explain", "quantize", "stochastic_round"]
