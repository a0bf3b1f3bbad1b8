"""Where a value lies in a network, found in one sweep from the inputs on."""

from __future__ import annotations

import onnx_ir as ir

from ..graph.operands import base_of, clip_bounds, operands
from ..graph.quantized import is_layer_weight
from ..graph.scopes import Flow, Link
from ..graph.values import constant_of, given_inputs, is_op, next_node
from .op_kinds import (
    BLENDS,
    CLAMPS,
    NORMS,
    OBSERVERS,
    REARRANGEMENTS,
    RECTIFIERS,
    SELECTIONS,
    SQUASHES,
    data_inputs,
    is_product,
)


class Layers:
    hidden: set[ir.Value]
    """They follow a product and a nonlinearity, so they are features, and no longer raw data."""
    steep: set[ir.Value]
    """Powers and probabilities, whose smallest elements may be far below the range of fp16."""
    attention: dict[ir.Node, ir.Node]
    """For each of the two products around a Softmax, the other."""

    def __init__(self, flow: Flow) -> None:
        self.hidden, self.steep, self.attention = set(), set(), {}
        last_product: dict[ir.Value, ir.Node] = {}
        weighing: dict[ir.Value, ir.Node] = {}
        for node in flow.sweep(lambda value: (value in self.hidden, value in self.steep)):
            if isinstance(node, Link):
                for kind in (self.hidden, self.steep):
                    kind.update([node.target] if node.source in kind else ())
                if node.source in last_product:
                    last_product[node.target] = last_product[node.source]
                continue
            inputs = [] if is_op(node, *OBSERVERS) else given_inputs(node)
            before = next((last_product[v] for v in inputs if v in last_product), None)
            if source := node if is_product(node) else before:
                last_product.update(dict.fromkeys(node.outputs, source))
            if (before and ends_a_layer(node)) or not self.hidden.isdisjoint(inputs):
                self.hidden.update(node.outputs)
            if self._is_steep(node):
                self.steep.update(node.outputs)

            first = next((weighing[v] for v in inputs if v in weighing), None)
            if is_op(node, "Softmax") and before and _has_no_weight(before):
                weighing[node.outputs[0]] = before
            elif first and is_product(node) and _has_no_weight(node):
                self.attention |= {first: node, node: first}
            elif first and is_op(node, *REARRANGEMENTS, "Cast", "Where"):
                weighing[node.outputs[0]] = first

    def _is_steep(self, node: ir.Node) -> bool:
        if is_op(node, "Exp", "Pow", "ReduceSumSquare", "Softmax") or _is_square(node):
            return True
        computed = [value for value in data_inputs(node).values() if constant_of(value) is None]
        keeps_it = is_op(node, *REARRANGEMENTS, *SELECTIONS, *BLENDS, *CLAMPS, "ReduceSum", "Sqrt")
        return keeps_it and bool(computed) and self.steep.issuperset(computed)


def ends_a_layer(node: ir.Node) -> bool:
    """A norm or an activation function. Networks are trained to bear small errors before one."""
    is_listed = is_op(node, *NORMS, *SQUASHES, *RECTIFIERS, "Attention")
    return is_listed or clip_bounds(node) == (0, 6) or _is_snake(node)


def _has_no_weight(product: ir.Node) -> bool:
    return not any(map(is_layer_weight, product.inputs[:2]))


def _is_square(node: ir.Node) -> bool:
    result = node.outputs[0]
    return base_of(result, 2) is not None or len(set(operands(result, "Mul"))) == 1


def _is_snake(node: ir.Node) -> bool:
    """The sine of x + sin(a * x)^2 / a, which vocoders put after every layer."""
    square = next_node(node) if is_op(node, "Sin") else None
    if square is None or not _is_square(square):
        return False
    if (reader := next_node(next_node(square, "Mul", "Div") or square, "Add")) is None:
        return False
    angle = given_inputs(node)[0]
    return not {angle, *operands(angle, "Mul")}.isdisjoint(reader.inputs)
