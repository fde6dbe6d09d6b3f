"""Evaluators for each task, held-out splits, baselines and bootstrap statistics."""
