"""Fused Triton kernels, and your own, as ONNX Runtime custom ops.

Each folder imports only those above it:

session  InferenceSession: its options, its cache, its engine and its recovery from overflows
drop_in  our sessions in place of those that a program makes itself
warming  the plans for ranges of input shapes, ahead of any request
bundles  compiling a model for a host with no Python
cli      the `ort-triton` command
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import functional as functional
    from .bundles.compiling import compile_model as compile_model
    from .drop_in.installing import install as install
    from .ep.eager.calls import call as call
    from .graph_rewrites import ModelError as ModelError
    from .graph_rewrites import Report as Report
    from .graph_rewrites import RewriteResult as RewriteResult
    from .graph_rewrites import rewrite_model as rewrite_model
    from .graph_rewrites.by_hand.new_nodes import add_node as add_node
    from .graph_rewrites.patterns.pattern import register_pattern as register_pattern
    from .graph_rewrites.patterns.replacing import replace_pattern as replace_pattern
    from .ops.planning.plan import Plan as Plan
    from .ops.planning.registry import register_op as register_op
    from .ops.planning.tensor import Tensor as Tensor
    from .ops.planning.tensor import TensorMap as TensorMap
    from .session.inference_session import InferenceSession as InferenceSession
    from .session.stock_sessions import get_library_path as get_library_path
    from .tuning import tune as tune
    from .warming.coverage import warm_up as warm_up

    __version__: str


# Each name loads on first use, so rewriting imports neither torch nor Triton, and so on.
_HOMES = {
    "InferenceSession": ".session.inference_session",
    "ModelError": ".graph_rewrites",
    "Plan": ".ops.planning.plan",
    "Report": ".graph_rewrites",
    "RewriteResult": ".graph_rewrites",
    "Tensor": ".ops.planning.tensor",
    "TensorMap": ".ops.planning.tensor",
    "add_node": ".graph_rewrites.by_hand.new_nodes",
    "call": ".ep.eager.calls",
    "compile_model": ".bundles.compiling",
    "get_library_path": ".session.stock_sessions",
    "install": ".drop_in.installing",
    "register_op": ".ops.planning.registry",
    "register_pattern": ".graph_rewrites.patterns.pattern",
    "replace_pattern": ".graph_rewrites.patterns.replacing",
    "rewrite_model": ".graph_rewrites",
    "tune": ".tuning",
    "warm_up": ".warming.coverage",
}
__all__ = sorted([*_HOMES, "functional"])


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ort-triton")
    if name == "functional":
        return importlib.import_module(".functional", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
