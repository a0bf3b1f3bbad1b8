"""One pass over memory: elementwise programs, reductions, norms and pools."""
