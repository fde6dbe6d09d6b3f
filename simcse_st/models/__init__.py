"""Finding, loading, checking and fingerprinting models."""
