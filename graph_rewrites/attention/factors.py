"""Take the scales and the widening Casts out of attention's q, k and v, where they cost a launch.

The kernel scales its products instead, and those of two halves are exact in fp32.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.operands import number_of, widened_from
from ..graph.values import (
    HALVES,
    RESHAPES,
    given_inputs,
    is_op,
    scalar_of,
    sole_reader,
    unique_name,
)
from .scores import is_ordinary
from .spelling import Spelling

_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class Factor:
    """It is `source` times `scale`, put through the nodes that made `views`."""

    source: ir.Value
    views: tuple[ir.Value, ...] = ()
    scale: float = 1.0

    def unscaled(self, before: ir.Node) -> ir.Value:
        """Others may read the views as they are, so they are made again."""
        assert before.graph is not None
        x = self.source
        for view in self.views:
            node = view.producer()
            assert node is not None
            outputs = [
                ir.val(unique_name(before.graph, f"{old.name}_unscaled"), x.dtype, dims_of(old))
                for old in node.outputs
            ]
            inputs = x, *node.inputs[1:]
            before.prepend(ir.node(node.op_type, inputs, dict(node.attributes), outputs=outputs))
            x = outputs[node.outputs.index(view)]
        return x


def factors_of(spelling: Spelling) -> tuple[Factor, Factor, Factor]:
    if spelling.cache:  # It keeps the keys and values as they are.
        return _factor(spelling.q, scales=True, casts=False), Factor(spelling.k), Factor(spelling.v)
    q, k = (_factor(x, scales=True, casts=True) for x in (spelling.q, spelling.k))
    if q.source.dtype != k.source.dtype:
        q, k = (_factor(x, scales=True, casts=False) for x in (spelling.q, spelling.k))
    # Weights are rounded to the type of the values, so the model must have rounded as much itself.
    v = _factor(spelling.v, scales=False, casts=not spelling.weights)
    is_as_precise = v.source.dtype in (spelling.q.dtype, _narrowed_to(spelling.result))
    return q, k, v if is_as_precise else Factor(spelling.v)


def origin_of(value: ir.Value) -> ir.Value:
    """The tensor in which the kernel will find a factor."""
    return [value, *(factor.source for factor, _ in _way_back(value, True, True))][-1]


def _factor(value: ir.Value, scales: bool, casts: bool) -> Factor:
    simpler = (factor for factor, is_view in _way_back(value, scales, casts) if not is_view)
    return [Factor(value), *simpler][-1]


def _way_back(x: ir.Value, scales: bool, casts: bool) -> Iterator[tuple[Factor, bool]]:
    """`x` in terms of ever earlier values, and whether each step was through a view."""
    views: tuple[ir.Value, ...] = ()
    scale = 1.0
    for _ in range(_LONGEST_CHAIN):
        if (node := x.producer()) is None:
            return
        if is_view := _is_view(node):
            x, views = given_inputs(node)[0], (x, *views)
        elif casts and (narrow := widened_from(x)):
            x = narrow
        elif scales and (scaling := _scaling(node)) and is_ordinary(scale * scaling[1]):
            x, scale = scaling[0], scale * scaling[1]
        else:
            return
        yield Factor(x, views, scale), is_view


def _is_view(node: ir.Node) -> bool:
    selects = is_op(node, "Gather") and scalar_of(node.inputs[1]) is not None
    return selects or is_op(node, *RESHAPES, "Expand", "Slice", "Split", "Tile", "Transpose")


def _scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """What a node multiplies by a number, and that number."""
    if not is_op(node, "Mul", "Div"):
        return None
    for source, other in (node.inputs, node.inputs[::-1])[: 2 if node.op_type == "Mul" else 1]:
        number = number_of(other) if other else None
        if source and number and dims_of(source) == dims_of(node.outputs[0]):
            return source, number if node.op_type == "Mul" else 1 / number
    return None


def _narrowed_to(value: ir.Value) -> ir.DataType | None:
    """The half-precision type in which alone a value is read, if there is one."""
    while (reader := sole_reader(value)) and is_op(reader, *RESHAPES, "Transpose"):
        value = reader.outputs[0]
    dtype = reader.outputs[0].dtype if reader and is_op(reader, "Cast") else value.dtype
    return dtype if dtype in HALVES else None
