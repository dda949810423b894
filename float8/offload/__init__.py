"""Reaches the weights that accelerate or diffusers keep on the CPU or the disk between forward passes."""
