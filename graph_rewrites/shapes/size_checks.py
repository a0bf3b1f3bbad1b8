"""Make a run fail, with a message, unless sizes that a rewrite took to be equal are.

A check is a few standard nodes that end in a Reshape's target. They compute on sizes, so ONNX
Runtime keeps them on the host: they launch nothing, and a CUDA graph is captured around them.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import rank_of
from ..graph.values import input_of, unique_name
from ..report import Report
from .inference import TypedInserter

_KEY = "size_check"


def require_equal(before: ir.Node, left: ir.Value, right: ir.Value, requirement: str) -> None:
    """Only 0 is an index into one element, and ONNX Runtime's error quotes the node's name."""
    assert before.graph is not None
    op = TypedInserter(before)
    check = op.node("Gather", [0], op.Abs(op.Sub(left, right)))
    check.name = unique_name(before.graph, f"ort-triton requires that {requirement}")
    check.meta[_KEY] = True


def is_check(node: ir.Node) -> bool:
    """Whether this rewrite made the node as a check. Nothing reads it until `attach_checks`."""
    return _KEY in node.meta


def attach_checks(model: ir.Model, report: Report) -> None:
    """Make the next product depend on each check, so that no tool takes it for dead code.

    Its input goes through a Reshape to the check's zeros, which keeps every dim and copies nothing.
    That would stand in fusion's way, so it is added afterwards.
    """
    waiting: list[ir.Value] = []
    for node in model.graph:
        if is_check(node):
            waiting.append(node.outputs[0])
        source = input_of(node, 0) if node.op_type.endswith(("Attention", "MatMul")) else None
        while waiting and source and source.producer() and (rank := rank_of(source)):
            zeros = TypedInserter(node).Gather(waiting.pop(), [0] * rank)
            checked = Inserter(node, source).Reshape(source, zeros)
            checked.type, checked.shape = source.type, source.shape
            node.replace_input_with(0, source := checked)
