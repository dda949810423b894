"""The CUDA casts. Each .cu file has its launcher in the .py file beside it."""
