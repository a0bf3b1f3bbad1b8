"""Each spelling of a block-quantised weight, in the one form of `graph.quantized`."""
