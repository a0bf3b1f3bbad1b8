"""Single nodes that stand in for spelled-out functions on their way into custom nodes.

A stand-in is named after a standard op that the model's opset may lack. None is left after fusion,
and a body spells each out again, in fp32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ..graph.builder import Builder, Inserter

_FP32 = ir.DataType.FLOAT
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


def spell_out(op: Builder, op_type: str, x: ir.Value | None, **attributes: Any) -> ir.Value:
    """What a stand-in computes, in ops that every opset has."""
    source, target = map(attributes.pop, TYPE_ATTRIBUTES)
    assert x is not None
    x = x if source == _FP32 else op.Cast(x, to=_FP32)
    if op_type == "Gelu":
        y = _gelu(op, x, **attributes)
    else:
        y = _normalised(op, x, op_type == "LayerNormalization", **attributes)
    return y if target == _FP32 else op.Cast(y, to=target)


def _gelu(op: Builder, x: ir.Value, approximate: str) -> ir.Value:
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715))
        curve = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1.0))


def _normalised(
    op: Builder,
    x: ir.Value,
    centred: bool,
    axes: Sequence[int],
    epsilon: float,
    grouped: Sequence[int] = (),
) -> ir.Value:
    """With `grouped`, the number and the size of the groups, `axes` are all but the batch."""
    if grouped:
        # A zero copies the size at its own position, so the spatial axes must not move.
        spatial = [0] * (len(axes) - 1)
        x = op.Reshape(op.Unsqueeze(x, axes=[2]), [0, *grouped, *spatial])
        x = _normalised(op, x, centred, [axis + 1 for axis in axes], epsilon)
        return op.Squeeze(op.Reshape(x, [0, math.prod(grouped), 1, *spatial]), axes=[2])
    if centred:
        x = op.Sub(x, op.ReduceMean(x, axes=axes))
    return op.Div(x, op.Sqrt(op.Add(op.ReduceMean(op.Pow(x, 2.0), axes=axes), epsilon)))
