"""Finds, reads and writes a checkpoint's files, whatever their tensors mean."""
