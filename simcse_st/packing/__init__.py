"""Packed batches, the model copy that takes them, and the checks that validate it."""
