"""Chooses a model's layers, converts their weights in place, and reports what it did."""
