"""The CUDA kernels of a mixture of experts."""
