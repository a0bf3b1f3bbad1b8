"""Single nodes that stand in for spelled-out functions on their way into custom nodes.

A stand-in is named after a step, or a standard op that the model's opset may lack. None is left
after fusion, and a body spells each out again, in fp32.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ..graph.builder import Inserter

_KEY = "stands_in"
TYPE_ATTRIBUTES = ("from", "to")
"""The element types of a stand-in's input and output, which tell its operation from a real one."""


def insert_stand_in(
    before: ir.Node,
    op_type: str,
    x: ir.Value,
    dtype: ir.DataType,
    name: str | None = None,
    **attributes: Any,
) -> ir.Value:
    types = dict(zip(TYPE_ATTRIBUTES, (int(x.dtype or dtype), int(dtype)), strict=True))
    node = Inserter(before).node(op_type, x, **attributes, **types)
    result = node.outputs[0]
    result.type, result.shape = ir.TensorType(dtype), x.shape
    node.name = name or node.name
    mark_stand_in(node)
    return result


def mark_stand_in(node: ir.Node) -> None:
    node.meta[_KEY] = True


def is_stand_in(node: ir.Node) -> bool:
    return _KEY in node.meta
