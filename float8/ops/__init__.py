"""The `torch.ops.float8` operators: schemas, fakes and autograd. Eager and compiled code both run these.

A weight is `qdata` [..., N, K] with a grid `scale`, whose blocks are `block_rows` x `block_columns`; 0 spans the
whole dimension. Products and casts give contiguous results. Exported programs name these schemas, so they only ever
gain trailing arguments with defaults. They never name the operators that start with an underscore.
"""

from float8.ops.attention import attention, attention_call
from float8.ops.casts import (
    check_scale,
    dequantize,
    merge_lora,
    quantize,
    require_finite,
    seed_tensor,
    stochastic_round,
)
from float8.ops.gradients import grouped_input_gradient, grouped_weight_gradient, linear_gradients, quantize_columns
from float8.ops.library import operator, per_matrix
from float8.ops.mixtures import mixture_of_experts, sort_rows, weighted_sum
from float8.ops.products import grouped_linear, linear, quantize_rows, quantized_linear, sibling_linears
