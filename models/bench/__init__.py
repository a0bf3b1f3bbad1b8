"""The three benchmarks, and what their records and reports share.

models   whole models
ops      single ops
serving  start-up, changing shapes, bundles and memory
"""
