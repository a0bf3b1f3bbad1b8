"""Whether an op passes on an infinity or a NaN in one of its inputs, as some value not finite."""

from __future__ import annotations

from collections.abc import Set

import onnx_ir as ir

from ..graph.operands import number_of, uncast
from ..graph.values import FLOATS, attribute_of, constant_of, given_inputs, is_op, producer_of
from ..nodes.anchors import anchor_for, is_anchor
from ..report import Refusal
from .op_kinds import BLENDS, NORMS, REARRANGEMENTS, SELECTIONS, STATISTICS, is_product

_PASSING = (
    *(*REARRANGEMENTS, *SELECTIONS, *BLENDS, *NORMS, *STATISTICS),
    *("Cos", "Gelu", "HardSwish", "LeakyRelu", "Log", "LRN", "Mish", "PRelu", "Sin"),
    *("Softmax", "Softsign"),
)
_EXTREMES = ("GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin")


def passes_on(node: ir.Node, value: ir.Value, tainted: Set[ir.Value]) -> bool:
    """`tainted` has the values that an overflow may have changed."""
    if is_op(node, "Cast"):
        return node.outputs[0].dtype in FLOATS
    if is_op(node, "Pow"):
        return (number_of(given_inputs(node)[1]) or 0) > 0
    if is_op(node, "Div"):
        return node.inputs[0] is value
    if is_op(node, "Where"):
        return node.inputs[0] not in tainted
    if is_op(node, "Relu"):
        return _overflows_upwards(value)
    if is_op(node, *_EXTREMES, "DynamicQuantizeLinear"):
        return _has_kernel(node)  # ONNX Runtime's own pass over a NaN.
    if is_op(node, "Attention") and attribute_of(node, "softcap"):
        return value not in node.inputs[:2]
    return is_product(node) or (is_op(node, *_PASSING) and not is_op(node, "Exp", "Reciprocal"))


def _has_kernel(node: ir.Node) -> bool:
    try:
        return is_anchor(node) and bool(anchor_for(node))
    except Refusal:
        return False


def _overflows_upwards(value: ir.Value, sums: int = 2) -> bool:
    """Whether an infinity in a product that makes this value gives some +inf or NaN here.

    A Relu lets those through. A -inf that arises here is right to become 0.
    """
    node = uncast(value).producer()
    if node is None:
        return True
    if is_op(node, "MaxPool"):
        return producer_of(uncast(given_inputs(node)[0]), "Relu") is not None
    if is_op(node, "Add") and sums:
        return all(_overflows_upwards(term, sums - 1) for term in given_inputs(node))
    return is_op(node, "Relu") or _has_both_signs(node)


def _has_both_signs(layer: ir.Node) -> bool:
    """Whether each element of a layer's input meets a weight of either sign, or a zero."""
    weight = constant_of(layer.inputs[1]) if is_op(layer, "Conv", "Gemm", "MatMul") else None
    if weight is None or weight.ndim < 2 or not weight.size:
        return False
    bits = weight.view(f"i{weight.itemsize}")  # They have the same signs, and compare faster.
    if is_op(layer, "Conv"):
        groups = attribute_of(layer, "group", 1)
        bits, outputs = bits.reshape(groups, len(bits) // groups, -1), 1
    else:
        outputs = 0 if attribute_of(layer, "transB") else -1
    return bool((bits.min(outputs) <= 0).all() and (bits.max(outputs) >= 0).all())
