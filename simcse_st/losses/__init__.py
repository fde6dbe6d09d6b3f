"""Training objectives: InfoNCE and the losses that are built on it."""
