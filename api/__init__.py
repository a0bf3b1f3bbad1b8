"""Fused Triton kernels, and your own, as ONNX Runtime custom ops."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .ep.eager import call
    from .ep.library import get_library_path
    from .graph_rewrites import ModelError, Report, RewriteResult, rewrite_model
    from .ops.plan import Plan
    from .ops.registry import register_op
    from .ops.tensor import Tensor
    from .session import InferenceSession

__all__ = [
    "InferenceSession",
    "ModelError",
    "Plan",
    "Report",
    "RewriteResult",
    "Tensor",
    "call",
    "get_library_path",
    "register_op",
    "rewrite_model",
]

# Each name loads on first use, so rewriting imports neither torch nor Triton, and so on.
_HOMES = {
    "InferenceSession": ".session",
    "ModelError": ".graph_rewrites",
    "Plan": ".ops.plan",
    "Report": ".graph_rewrites",
    "RewriteResult": ".graph_rewrites",
    "Tensor": ".ops.tensor",
    "call": ".ep.eager",
    "get_library_path": ".ep.library",
    "register_op": ".ops.registry",
    "rewrite_model": ".graph_rewrites",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
