"""Compute on small tensors what a model first repeats along some axes.

A value's *core* is a smaller one that broadcasts to it. An elementwise node's core is the same op
on its inputs' cores, and where that has the node's own shape it takes the node's place. So a
padding mask stays [batch, 1, 1, keys] until it meets the scores, and one that hides nothing goes.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...ops.spec.formulas import FORMULAS
from ..contents.ramps import COMPARISONS, strides_of
from ..graph.dims import dims_of, long_axes
from ..graph.values import RESHAPES, add_constant, attribute_of, constant_of, is_op, sole_reader
from ..report import Report
from ..shapes.inference import TypedInserter
from ..shapes.rules import BROADCASTING
from .constant_folding import evaluate
from .no_ops import passed_through

_ALL_BROADCAST_SINCE = 8
_ELEMENTWISE = {*BROADCASTING, *FORMULAS} - {"Clip", "PRelu"}  # Those two broadcast one way only.
_SELECTING = (*RESHAPES, "Gather", "GatherElements", "GatherND", "Slice", "Tile", "Transpose")


def narrow_broadcasts(model: ir.Model, report: Report) -> None:
    """Shapes must be inferred. The cores that nothing came of are left as dead code."""
    if model.graph.opset_imports.get("", 0) < _ALL_BROADCAST_SINCE:
        return
    cores = _Cores(model.graph)
    for node in model.graph:
        output = node.outputs[0]
        dims = dims_of(output)
        if dims is None or 0 in dims or (core := cores.derive(node)) is None:
            continue
        if (own := dims_of(core)) is None:
            continue
        if own == dims and not output.is_graph_output():
            output.replace_all_uses_with(core)
            report.simplified["broadcast left to its readers"] += 1
        elif len(long_axes(own)) < len(long_axes(dims)) or sole_reader(output):
            cores.known[output] = core  # Otherwise the core might only double the work.


class _Cores:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self.known: dict[ir.Value, ir.Value] = {}

    def of(self, value: ir.Value) -> ir.Value:
        if value not in self.known and (array := constant_of(value)) is not None:
            smaller = _without_repeats(array)
            self.known[value] = self._constant(smaller) if smaller.size < array.size else value
        return self.known.get(value, value)

    def derive(self, node: ir.Node) -> ir.Value | None:
        inputs = [value for value in node.inputs if value is not None]
        if is_op(node, "Expand"):
            return self.of(inputs[0])
        if is_op(node, "ConstantOfShape"):
            fill = attribute_of(node, "value")
            return self._constant(np.float32(0) if fill is None else fill.numpy().flat[0])
        if (verdict := _foregone_comparison(node)) is not None:
            return self._constant(np.bool_(verdict))
        if is_op(node, *_ELEMENTWISE):
            return self._apply(node, [self.of(value) for value in inputs])
        if is_op(node, *_SELECTING) and _is_cheap_to_scan(inputs[0]):
            array = constant_of(self.of(inputs[0]))
            if array is not None and array.size == 1:
                return self._constant(array.reshape(()))
        if is_op(node, "Gather") and attribute_of(node, "axis", 0) == 0:
            return self._apply(node, [inputs[0], self.of(inputs[1])])
        return None

    def _apply(self, node: ir.Node, inputs: list[ir.Value]) -> ir.Value | None:
        if inputs == list(node.inputs):
            return None
        if source := passed_through(node.op_type, inputs):
            return source
        core = TypedInserter(node)(node.op_type, *inputs, **node.attributes)
        array = evaluate(core)
        return core if array is None else self._constant(array)

    def _constant(self, array: np.ndarray | np.generic) -> ir.Value:
        return add_constant(self._graph, "unrepeated", np.array(array))


def _is_cheap_to_scan(value: ir.Value) -> bool:
    """Tables of weights never hold one value."""
    return value.const_value is None or not (value.dtype and value.dtype.is_floating_point())


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """Bits are compared, so NaN equals itself and -0.0 differs from 0.0. Vectors stay whole."""
    if array.ndim < 2 or array.dtype.kind in "OSU" or array.itemsize > 8:
        return array
    bits = array.view(f"u{array.itemsize}")
    for axis in range(array.ndim):
        if bits.shape[axis] > 1 and np.all(bits == (first := bits.take([0], axis))):
            bits = first
    return bits.view(array.dtype)


def _foregone_comparison(node: ir.Node) -> bool | None:
    """The one result of comparing positions, which are never negative, with a bound below them."""
    if not is_op(node, *COMPARISONS):
        return None
    for order in (1, -1):
        positions, other = node.inputs[::order]
        bound = constant_of(other)
        if bound is not None and bound.size == 1 and strides_of(positions) is not None:
            compare, limit = COMPARISONS[node.op_type], bound.item()
            first, second = (compare(*(at, limit)[::order]) for at in (0, 1))
            return bool(first) if limit <= 0 and first == second else None
    return None
