"""Fine-tuning in fp8: the backward products, and the optimizer."""
