"""The search index and the classifier."""
