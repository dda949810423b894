"""The contract's cases for a mixture of experts."""
