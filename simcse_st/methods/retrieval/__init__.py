"""The `retrieval` recipe: fine-tuning for search over a user's documents."""
