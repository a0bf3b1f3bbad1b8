"""ONNX in, ONNX out: simplify a model and fuse its nodes. Imports neither torch nor triton.

Start at `pipeline`, which lists the passes. `report` and `tracing` say what they did.
Each folder imports only those above it:

graph       values, symbolic sizes and views, and the builder of new nodes
files       loading and saving
shapes      shape inference
contents    what a tensor is known to hold
opsets      old opsets and retired ops, in the terms of later ones
standard    passes that clean up, and leave only standard nodes
subgraphs   each subgraph of If, Loop and Scan as a model of its own
folding     passes that fold neighbours into convolutions and products
runtime     what ONNX Runtime needs to open, run and capture the result
nodes       what a custom node may hold, and its config and body
quantized   quantised weights and activations, from any spelling to one
by_hand     the custom nodes that users add themselves
patterns    users' ops, in place of the standard nodes that they compute
composites  norms, softmaxes and GELUs, from any spelling to one
precision   which values go to fp16, and how an overflow shows
attention   attention as an anchor
contrib     ONNX Runtime's contrib ops, as standard ones
grouping    which nodes become one
fusion      each group as a custom node, and the layouts between them
"""

from .files.loading import ModelError, load_model
from .pipeline import RewriteResult, rewrite_model
from .report import Report

__all__ = ["ModelError", "Report", "RewriteResult", "load_model", "rewrite_model"]
