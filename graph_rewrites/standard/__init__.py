"""Passes from standard nodes to fewer or cheaper standard nodes."""
