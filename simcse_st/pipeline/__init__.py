"""One run from its recipe to run.json: run directory, provenance, finalization and sweeps."""
