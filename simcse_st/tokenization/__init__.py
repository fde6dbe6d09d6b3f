"""Tokenization, prompts and token-level data augmentation."""
