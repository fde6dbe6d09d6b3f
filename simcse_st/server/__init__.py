"""The HTTP application of `serve`. It needs the `serve` extra."""
