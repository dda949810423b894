"""Reads and writes checkpoints. `open_checkpoint` opens any of them lazily, and everything else builds on it."""

from float8.checkpoint.into_model import load_
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.checkpoint.reading import load, open_checkpoint
from float8.checkpoint.saving import save

__all__ = ["Checkpoint", "Entry", "load", "load_", "open_checkpoint", "save"]
