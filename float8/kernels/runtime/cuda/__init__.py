"""Compiling CUDA C++ with NVRTC on first use, and launching it."""
