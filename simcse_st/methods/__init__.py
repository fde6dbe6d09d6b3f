"""One module for each training method. `recipes/registry.py` lists them, and `pipeline/runner.py` runs any of them."""
