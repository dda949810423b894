"""The CUDA kernels that cast and transpose for the backward pass."""
