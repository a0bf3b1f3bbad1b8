"""Single nodes that stand in for spelled-out functions on their way into custom nodes.

A stand-in is named after a standard op that the model's opset may lack. None is left after fusion,
and a body spells each out again, in fp32.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.values import insert_node
from .description import Operation, Source

_KEY = "stands_in"
TYPE_ATTRIBUTES = ("from", "to")
"""The element types of a stand-in's input and output, which tell its operation from a real one."""


def insert_stand_in(
    before: ir.Node, op_type: str, x: ir.Value, dtype: ir.DataType, **attributes: Any
) -> ir.Value:
    types = dict(zip(TYPE_ATTRIBUTES, (int(x.dtype or dtype), int(dtype)), strict=True))
    result = insert_node(before, op_type, [x], op_type.lower(), **attributes, **types)
    result.type, result.shape = ir.TensorType(dtype), x.shape
    node = result.producer()
    assert node is not None
    node.meta[_KEY] = True
    return result


def is_stand_in(node: ir.Node) -> bool:
    return _KEY in node.meta


def spell_out(body: Iterable[Operation], opset: int) -> Iterator[Operation]:
    """The same body, with only ops of this opset."""
    for operation in body:
        attributes = {attribute.name: attribute.value for attribute in operation.attributes}
        if not attributes.keys() >= set(TYPE_ATTRIBUTES):
            yield operation
            continue
        op = _Writer(operation.result, opset)
        source, target = map(attributes.pop, TYPE_ATTRIBUTES)
        x = operation.args[0] if source == _FP32 else op("Cast", operation.args[0], to=_FP32)
        if operation.op_type == "Gelu":
            y = _gelu(op, x, **attributes)
        else:
            y = _normalised(op, x, operation.op_type == "LayerNormalization", **attributes)
        if target != _FP32:
            op("Cast", y, to=target)
        yield from op.finish()


_FP32 = int(ir.DataType.FLOAT)


class _Writer:
    """`op("Add", x, 1.0)` appends an operation, and names its result."""

    def __init__(self, result: str, opset: int) -> None:
        self.result, self.opset = result, opset
        self.operations: list[Operation] = []

    def __call__(self, op_type: str, *args: Source | float, **attributes: Any) -> str:
        name = f"{self.result}.{len(self.operations)}"
        sources = tuple(np.array(a, np.float32) if isinstance(a, float) else a for a in args)
        given = tuple(ir.convenience.convert_attributes(attributes))
        self.operations.append(Operation(name, op_type, sources, given))
        return name

    def finish(self) -> list[Operation]:
        *others, last = self.operations
        return [*others, Operation(self.result, last.op_type, last.args, last.attributes)]


def _gelu(op: _Writer, x: Source, approximate: str) -> str:
    if approximate == "tanh":
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op("Erf", op("Div", x, math.sqrt(2)))
    return op("Mul", op("Mul", x, 0.5), op("Add", curve, 1.0))


def _normalised(op: _Writer, x: Source, centred: bool, axis: int, epsilon: float) -> str:
    """`axis` counts from the end."""
    axes = list(range(axis, 0))

    def mean(value: Source) -> str:
        if op.opset < 18:
            return op("ReduceMean", value, axes=axes)
        return op("ReduceMean", value, np.array(axes, np.int64))

    if centred:
        x = op("Sub", x, mean(x))
    return op("Div", x, op("Sqrt", op("Add", mean(op("Pow", x, 2.0)), epsilon)))
