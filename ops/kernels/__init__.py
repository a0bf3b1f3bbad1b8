"""The built-in ops: each family's planners and Triton kernels."""
