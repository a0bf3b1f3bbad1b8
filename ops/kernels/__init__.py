"""The built-in ops. Each folder imports only those above it:

rowwise    one pass over memory: elementwise programs, reductions, norms and pools
movement   ops that only move data
gemm       matrix products
conv       convolutions, their transposes and their gradients
attention  attention in one pass

A family's `__init__` declares its ops' traits for the rewriter, and so must not import Triton.
"""
