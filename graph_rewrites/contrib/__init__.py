"""ONNX Runtime's contrib ops, as the standard ops that they stand for."""
