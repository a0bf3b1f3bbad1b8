"""`compile_model`: a folder that any ONNX Runtime host runs without Python."""
