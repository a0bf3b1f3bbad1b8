"""The CUDA driver and the GPUs, as Python sees them."""
