"""`InferenceSession`: from ONNX Runtime's arguments to an engine, and overflow recovery."""
