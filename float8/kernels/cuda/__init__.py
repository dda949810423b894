"""CUDA C++ kernels, compiled on first use by NVRTC. Each .cu file has its launcher in the .py file beside it."""
