"""Recognise half-precision arithmetic that is done for the sake of its rounding.

`(x + 1536) - 1536` rounds an fp16 number to an integer. A fused node would compute both steps in
fp32 and return x.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.values import HALVES, constant_of, is_op

_LEAST_SHIFT, _LEAST_FACTOR = 8, 1024
"""Smaller constants cost an ordinary number no more than a few bits."""

_BETWEEN = ("Clip", "Max", "Min")
"""A quantiser may clamp before it undoes its step."""


def rounds_on_purpose(node: ir.Node) -> bool:
    """Whether a node applies a large constant that a later one undoes."""
    if node.outputs[0].dtype not in HALVES or len(node.inputs) != 2:
        return False
    if shift := _shift(node):
        undone = (_shift(reader) / -shift for reader in _readers(node))
        return abs(shift) >= _LEAST_SHIFT and any(0.5 < share < 2 for share in undone)
    if factor := _factor(node):
        undone = (_factor(reader) * factor for reader in _readers(node))
        return max(factor, 1 / factor) >= _LEAST_FACTOR and any(0.5 < it < 2 for it in undone)
    return False


def _readers(node: ir.Node, detours: int = 2) -> list[ir.Node]:
    readers = list(node.outputs[0].consumers())
    clamps = [reader for reader in readers if detours and is_op(reader, *_BETWEEN)]
    return readers + [later for clamp in clamps for later in _readers(clamp, detours - 1)]


def _shift(node: ir.Node) -> float:
    """What an Add or Sub adds, or 0."""
    if not is_op(node, "Add", "Sub"):
        return 0.0
    left, right = map(_first_element, node.inputs)
    return left + right if node.op_type == "Add" else -right


def _factor(node: ir.Node) -> float:
    """The size of what a Mul or Div multiplies by, or 0."""
    if not is_op(node, "Mul", "Div"):
        return 0.0
    left, right = (abs(_first_element(value)) for value in node.inputs)
    return left + right if node.op_type == "Mul" else right and 1 / right


def _first_element(value: ir.Value | None) -> float:
    array = constant_of(value)
    return float(array.flat[0]) if array is not None and array.size else 0.0
