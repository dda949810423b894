"""Quantizing whole models in place."""

from float8.model.conversion import dequantize_, quantize_

__all__ = ["dequantize_", "quantize_"]
