"""Well-known models by name: their weights, their inputs and their ONNX exports."""
