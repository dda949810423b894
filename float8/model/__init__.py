"""Quantizing whole models in place."""

from float8.model.calibration import calibrate
from float8.model.comparison import compare
from float8.model.conversion import dequantize_, quantize_

__all__ = ["calibrate", "compare", "dequantize_", "quantize_"]
