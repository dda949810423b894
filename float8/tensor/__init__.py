"""Float8Tensor, and its handlers by topic. Importing a topic registers its handlers."""

from float8.tensor import as_strided, collectives, conv_weights, copies, experts, matmul, reads, sharding, views, writes  # noqa: F401
from float8.tensor.base import Float8Tensor
from float8.tensor.matmul import explain
from float8.tensor.quantization import quantize, stochastic_round

__all__ = ["Float8Tensor", "explain", "quantize", "stochastic_round"]
