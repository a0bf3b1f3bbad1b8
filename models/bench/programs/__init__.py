"""The calls that real programs make of ONNX Runtime, recorded once and replayed anywhere."""
