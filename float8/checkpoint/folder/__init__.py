"""Handles what lies beside a model's weights: its config, its tokenizer, and the other models of its pipeline."""
