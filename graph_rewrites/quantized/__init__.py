"""Quantised tensors: weights in blocks, and the pairs of QuantizeLinear and DequantizeLinear."""
