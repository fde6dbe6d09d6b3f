"""Access to the Hugging Face Hub: model ids, pinned commits, timeouts and error messages."""
