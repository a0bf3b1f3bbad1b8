"""Attention as one node, and its projections as one product."""
