"""What an op is, with no Triton: the rewriter shares these descriptions."""
