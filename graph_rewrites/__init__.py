"""ONNX in, ONNX out: simplify a model and fuse its nodes. Imports neither torch nor triton.

Start at `pipeline`, which lists the passes. Each folder imports only those above it:

graph      values, symbolic sizes and views
files      loading and saving
shapes     shape inference, and what else can be proven about a tensor
standard   passes that leave only standard nodes
nodes      what a custom node may hold, and its config and body
precision  which values go to fp16, and how an overflow shows
attention  attention as one node
fusion     every other custom node, and the layouts between them
"""

from .files.loading import ModelError, load_model
from .pipeline import RewriteResult, rewrite_model
from .report import Report

__all__ = ["ModelError", "Report", "RewriteResult", "load_model", "rewrite_model"]
