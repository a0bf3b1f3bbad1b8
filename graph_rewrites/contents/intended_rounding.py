"""Recognise arithmetic that is done for the sake of its rounding, and that fusion would change.

`(x + 1536) - 1536` rounds an fp16 number to an integer, but a fused node computes both steps in
fp32. In fp32 the trick survives fusion, except right after a product: Triton may start the sum from
the constant, and then every term is rounded.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.values import HALVES, RESHAPES, WEIGHTED, constant_of, given_inputs, input_of, is_op

_LEAST_SHIFT, _LEAST_FACTOR = 8, 1024
"""Smaller constants cost an ordinary number no more than a few bits."""

_SURE_SHIFT = 2**12
"""Masks are negative, and no other use is known for adding so much."""

_BETWEEN = ("Clip", "Max", "Min")
"""A quantiser may clamp before it undoes its step."""


def rounds_on_purpose(node: ir.Node) -> bool:
    """Whether a node applies a large constant, which as a rule a later one undoes."""
    is_half = node.outputs[0].dtype in HALVES
    if abs(shift := _shift(node)) >= _LEAST_SHIFT and (is_half or _adds_to_product(node)):
        undone = (_shift(reader) / -shift for reader in _readers(node))
        return shift >= _SURE_SHIFT or any(0.5 < share < 2 for share in undone)
    if is_half and (factor := _factor(node)) and max(factor, 1 / factor) >= _LEAST_FACTOR:
        return any(0.5 < _factor(reader) * factor < 2 for reader in _readers(node))
    return False


def _adds_to_product(node: ir.Node) -> bool:
    for value in given_inputs(node):
        source = value.producer()
        while source and is_op(source, *RESHAPES, "Cast", "Transpose"):
            source = given_inputs(source)[0].producer()
        if is_op(source, *WEIGHTED):
            return True
    return is_op(node, *WEIGHTED)


def _readers(node: ir.Node, detours: int = 2) -> list[ir.Node]:
    readers = list(node.outputs[0].consumers())
    clamps = [reader for reader in readers if detours and is_op(reader, *_BETWEEN)]
    return readers + [later for clamp in clamps for later in _readers(clamp, detours - 1)]


def _shift(node: ir.Node) -> float:
    """What an Add, a Sub or a layer's bias adds, or 0."""
    if is_op(node, *WEIGHTED):
        return _first_element(input_of(node, 2))
    if not is_op(node, "Add", "Sub") or len(node.inputs) != 2:
        return 0.0
    left, right = map(_first_element, node.inputs)
    return left + right if node.op_type == "Add" else -right


def _factor(node: ir.Node) -> float:
    """The size of what a Mul or Div multiplies by, or 0."""
    if not is_op(node, "Mul", "Div") or len(node.inputs) != 2:
        return 0.0
    left, right = (abs(_first_element(value)) for value in node.inputs)
    return left + right if node.op_type == "Mul" else right and 1 / right


def _first_element(value: ir.Value | None) -> float:
    array = constant_of(value)
    is_number = array is not None and array.size and array.dtype.kind not in "OSUc"
    return float(array.flat[0]) if array is not None and is_number else 0.0
