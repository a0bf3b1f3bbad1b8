"""Recognise Softmax and LogSoftmax where they are spelled as reductions and arithmetic.

The maximum must be subtracted first. Without that the exponentials overflow where the op's do not.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.operands import either_order, operands, uncast
from ..graph.values import is_op
from .normalisations import reduction_of


class Softmax(NamedTuple):
    op_type: str
    x: ir.Value
    axes: list[int]


def softmax_at(node: ir.Node) -> Softmax | None:
    """What a node computes, if it is the last step of either function."""
    if not is_op(node, "Div", "Sub"):
        return None
    shifted: ir.Value | None
    total: ir.Value | None
    for left, right in either_order(node.outputs[0], node.op_type)[:1]:
        if node.op_type == "Div":
            op_type, shifted, total = "Softmax", _argument(left, "Exp"), uncast(right)
        else:
            op_type, shifted, total = "LogSoftmax", uncast(left), _argument(right, "Log")
        summed = reduction_of(total, "ReduceSum") if total else None
        if not (shifted and summed and _argument(summed.source, "Exp") is shifted):
            return None
        for x, other in either_order(shifted, "Sub")[:1]:
            peak = reduction_of(other, "ReduceMax")
            is_own = peak and uncast(peak.source) is uncast(x) and peak.axes == summed.axes
            if is_own and dims_of(x) == dims_of(node.outputs[0]):
                return Softmax(op_type, x, summed.axes)
    return None


def _argument(value: ir.Value, op_type: str) -> ir.Value | None:
    return next(map(uncast, operands(value, op_type)), None)
