"""`ort-triton bench-ops`: single ops beside the kernels of ONNX Runtime or PyTorch."""
