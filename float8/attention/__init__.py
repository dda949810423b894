"""Attention in eight bits: the function, and turning it on in a model."""

from float8.attention.function import explain_attention, scaled_dot_product_attention
from float8.attention.setting import set_attention

__all__ = ["explain_attention", "scaled_dot_product_attention", "set_attention"]
