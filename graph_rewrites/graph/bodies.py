"""The standard nodes that a user's op has replaced, for the passes that look through it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from .values import is_op

BODY = "body"
"""The key in such a node's `meta` of its `ir.Function`."""


def body_of(node: ir.Node) -> ir.Function | None:
    return node.meta.get(BODY)


def constant_value(name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """One that is in no graph yet."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)


def copy_body(
    body: ir.Function, inputs: Sequence[ir.Value | None], prefix: str
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Its nodes, applied to `inputs`, and their results. They and their constants have no graph."""
    copies: dict[ir.Value | None, ir.Value | None] = dict(zip(body.inputs, inputs, strict=True))
    made: dict[ir.Value, ir.Value] = {}
    nodes = []
    for node in body:
        names = [f"{prefix}/{value.name}" for value in node.outputs]
        if is_op(node, "Constant"):
            results = [constant_value(names[0], node.attributes["value"].value)]
        else:
            results = [ir.Value(name=name) for name in names]
            operands = [value and (made.get(value) or copies[value]) for value in node.inputs]
            nodes.append(ir.node(node.op_type, operands, node.attributes, outputs=results))
        made.update(zip(node.outputs, results, strict=True))
    return nodes, [made[value] for value in body.outputs]
