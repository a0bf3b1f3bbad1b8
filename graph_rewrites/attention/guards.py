"""The Where after a Softmax that gives a fully masked row weights of zero, and not NaN."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of, rank_of
from ..graph.operands import operands, uncast
from ..graph.values import (
    attribute_of,
    constant_of,
    discard_unread,
    given_inputs,
    integers_of,
    is_op,
    sole_reader,
)
from ..shapes.inference import TypedInserter


class Guard(NamedTuple):
    where: ir.Node
    peak: ir.Node | None
    """The ReduceMax that finds rows whose scores are all -inf. Without one, any NaN is zeroed."""


def guard_of(weights: ir.Value) -> Guard | None:
    """`Where(test, 0, weights)`, if nothing but it and its test reads the weights."""
    where = next((node for node in weights.consumers() if is_op(node, "Where")), None)
    if where is None or where.inputs[2] is not weights or weights.is_graph_output():
        return None
    condition, zero = given_inputs(where)[0], constant_of(where.inputs[1])
    if zero is None or zero.any() or dims_of(where.outputs[0]) != dims_of(weights):
        return None
    if sole_reader(condition) is not where:
        return None
    if operands(condition, "IsNaN") == [weights] and len(weights.uses()) == 2:
        return Guard(where, None)
    peak = _peak_compared_by(condition, weights) if len(weights.uses()) == 1 else None
    return Guard(where, peak) if peak else None


def guard_only_masked_rows(graph: ir.Graph) -> None:
    """In fp16, a row is also NaN if a query or a key has overflowed. That must not be hidden."""
    for node in graph if graph.opset_imports.get("", 0) >= 13 else ():
        weights = node.inputs[0] if is_op(node, "IsNaN") else None
        softmax = uncast(weights).producer() if weights else None
        if not weights or not softmax or not is_op(softmax, "Softmax"):
            continue
        if weights.dtype == ir.DataType.FLOAT16 and (guard := guard_of(weights)):
            scores, axis = given_inputs(softmax)[0], attribute_of(softmax, "axis", -1)
            assert scores.dtype is not None
            op, hidden = TypedInserter(node), np.array(-np.inf, scores.dtype.numpy())
            guard.where.replace_input_with(0, op.Equal(op.ReduceMax(scores, axes=[axis]), hidden))
            discard_unread(node.outputs[0])


def _peak_compared_by(condition: ir.Value, weights: ir.Value) -> ir.Node | None:
    """For `ReduceMax(scores) == -inf` over the last axis, where the weights are their Softmax."""
    pair, scores = operands(condition, "Equal"), operands(weights, "Softmax")
    hidden = constant_of(pair[1]) if pair and scores else None
    if hidden is None or not np.array_equal(hidden, -np.inf):
        return None
    peak, last = pair[0].producer(), (rank_of(weights) or 0) - 1
    if not peak or not is_op(peak, "ReduceMax") or sole_reader(pair[0]) is not condition.producer():
        return None
    is_by_row = integers_of(peak, "axes", 1) in ([-1], [last]) and attribute_of(peak, "keepdims", 1)
    return peak if is_by_row and peak.inputs[0] is scores[0] else None
