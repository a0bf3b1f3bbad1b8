"""ONNX in, ONNX out: simplify a model and fuse its nodes. Imports neither torch nor triton."""

from .model_files import ModelError, load_model
from .pipeline import RewriteResult, rewrite_model
from .report import Report

__all__ = ["ModelError", "Report", "RewriteResult", "load_model", "rewrite_model"]
