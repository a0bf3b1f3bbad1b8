"""Fused Triton kernels, and your own, as ONNX Runtime custom ops.

Each folder imports only those above it:

session  InferenceSession: its options, its engine and its recovery from overflows
bundles  compiling a model for a host with no Python
cli      the `ort-triton` command
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import functional
    from .bundles.compiling import compile_model
    from .ep.bridge.callback import get_library_path
    from .ep.eager.calls import call
    from .graph_rewrites import ModelError, Report, RewriteResult, rewrite_model
    from .graph_rewrites.by_hand.new_nodes import add_node
    from .ops.planning.plan import Plan
    from .ops.planning.registry import register_op
    from .ops.planning.tensor import Tensor, TensorMap
    from .session.inference_session import InferenceSession
    from .tuning import tune

    __version__: str

__all__ = [
    "InferenceSession",
    "ModelError",
    "Plan",
    "Report",
    "RewriteResult",
    "Tensor",
    "TensorMap",
    "add_node",
    "call",
    "compile_model",
    "functional",
    "get_library_path",
    "register_op",
    "rewrite_model",
    "tune",
]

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
    "get_library_path": ".ep.bridge.callback",
    "register_op": ".ops.planning.registry",
    "rewrite_model": ".graph_rewrites",
    "tune": ".tuning",
}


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
