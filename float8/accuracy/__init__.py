"""Runs a model on sample batches, to calibrate its activations, fit its weights, or compare it with the original."""
