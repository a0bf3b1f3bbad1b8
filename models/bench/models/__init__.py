"""`ort-triton bench`: whole models beside stock ONNX Runtime and torch.compile."""
