"""The fused training step, its CUDA graphs and its mixed-precision weights."""
