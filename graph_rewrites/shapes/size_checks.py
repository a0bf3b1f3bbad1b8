"""Make a run fail, with a message, unless sizes that a rewrite took to be equal are.

A check is a few standard nodes whose result nothing reads. They compute on sizes, so ONNX Runtime
keeps them on the host: they launch nothing, and a CUDA graph is captured around them.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.values import is_op, unique_name
from .inference import TypedInserter

_PREFIX = "ort-triton requires that "


def require_equal(before: ir.Node, left: ir.Value, right: ir.Value, requirement: str) -> None:
    """Only 0 is an index into one element, and ONNX Runtime's error quotes the node's name."""
    assert before.graph is not None
    op = TypedInserter(before)
    check = op.node("Gather", [0], op.Abs(op.Sub(left, right)))
    check.name = unique_name(before.graph, _PREFIX + requirement)


def is_check(node: ir.Node) -> bool:
    return is_op(node, "Gather") and (node.name or "").startswith(_PREFIX)
