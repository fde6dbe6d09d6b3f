"""Bulk computation of embeddings for inference."""
