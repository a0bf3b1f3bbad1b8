"""The op registry, planners and Triton kernels.

`node_format`, `program`, `formulas` and `window` describe ops without importing Triton, so the
rewriter can share them.
"""
