"""The contract's cases for products."""
