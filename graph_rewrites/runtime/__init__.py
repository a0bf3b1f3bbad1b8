"""What ONNX Runtime needs to open a model, to run it on the CPU and to capture it."""
