"""A mixture of experts, and the steps around its two products."""
