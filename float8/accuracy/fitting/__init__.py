"""Fitting scales and rounding to the inputs that each weight meets."""
