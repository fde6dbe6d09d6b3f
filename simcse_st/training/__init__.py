"""`SimCSETrainer`, with its collator, its choice of code path and its callbacks."""
