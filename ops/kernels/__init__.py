"""The built-in ops. Each folder imports only those above it:

rowwise    one pass over memory: programs with no anchor, reductions, norms and pools
gemm       matrix products
conv       convolutions, their transposes and their gradients
attention  attention in one pass
recurrent  LSTM and GRU, in one launch for all time steps

A family's `__init__` declares its ops' traits for the rewriter, and so must not import Triton.
"""
