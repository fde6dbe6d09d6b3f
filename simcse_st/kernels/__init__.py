"""PyTorch and Triton kernels, and the choice of precision. Only the `triton_*` modules import Triton."""
