"""The on-disk index. It takes embeddings, and imports no model code."""
