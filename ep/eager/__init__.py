"""Running ops on torch tensors, without ONNX Runtime."""
