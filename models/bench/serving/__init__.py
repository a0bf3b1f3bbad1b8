"""`ort-triton bench-serving`: models as a server meets them, beside stock ONNX Runtime.

served      a model, and the shapes of its requests
streams     the parts `start` and `shapes`: the first answer, and the requests after it
calls       the part `calls`: steady `run()` on arrays
soak        the part `soak`: answers and memory over many runs
bundles     the part `bundle`
cpu_parts   the parts `variants` and `rewriting`
suite       the order of their steps
report      the tables and the targets
"""
