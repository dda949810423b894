"""Faster ways to the reference's results. Plain tensors go in and out; nothing here knows of Float8Tensor."""
