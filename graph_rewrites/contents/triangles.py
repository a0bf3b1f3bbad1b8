"""Find the tensors that hold one number up to the diagonal, and one above it.

Causal masks are such tensors, however they are built. So are masks that hide nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.dims import Dims, dims_of, long_axes
from ..graph.values import RESHAPES, attribute_of, constant_of, given_inputs, input_of, standard_op
from ..shapes.arithmetic import listed_elements
from .ramps import COMPARISONS

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **COMPARISONS,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": np.asarray,
    "Equal": np.equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Where": np.where,
}
_LARGEST_EXACT = 2**53


class Triangle(NamedTuple):
    """Over the last two axes. `lower` includes the diagonal."""

    lower: float
    upper: float

    @property
    def is_uniform(self) -> bool:
        return self.lower == self.upper


class Triangles:
    """What one sweep over a sorted graph can prove."""

    def __init__(self, graph: ir.Graph) -> None:
        self._known: dict[ir.Value, Triangle | None] = {}
        self._counting: set[ir.Value] = set()
        """Values whose elements are 0, 1, 2 and so on."""
        for node in graph:
            if standard_op(node) and dims_of(result := node.outputs[0]) is not None:
                if self._counts(node):
                    self._counting.add(result)
                elif triangle := self._derive(node):
                    self._known[result] = triangle

    def get(self, value: ir.Value) -> Triangle | None:
        if value not in self._known and (array := constant_of(value)) is not None:
            self._known[value] = _triangle_in(array)
        return self._known.get(value)

    def _counts(self, node: ir.Node) -> bool:
        if node.op_type == "Range":
            start, _, step = map(listed_elements, node.inputs)
            return start == [0] and step == [1]
        return node.op_type in RESHAPES and node.inputs[0] in self._counting

    def _counted_axis(self, value: ir.Value) -> int | None:
        """The axis, from the end, along which a value holds its own index. No other is long."""
        dims, array = dims_of(value) or (), constant_of(value)
        long = long_axes(dims)
        if len(long) != 1:
            return None
        is_index = array is not None and np.array_equal(array.ravel(), np.arange(array.size))
        return long[0] if is_index or value in self._counting else None

    def _derive(self, node: ir.Node) -> Triangle | None:
        op, inputs, result = node.op_type, given_inputs(node), node.outputs[0]
        if op == "ConstantOfShape":
            fill = attribute_of(node, "value")
            return Triangle(0, 0) if fill is None else _triangle_in(fill.numpy())
        if op in COMPARISONS and (compared := self._compare_positions(op, *inputs)):
            return compared
        if op in (*RESHAPES, "Expand", "Trilu"):
            inputs = inputs[:1]
        elif op not in _ELEMENTWISE or result.dtype is None:
            return None
        if any(value.const_value is None and value not in self._known for value in inputs):
            return None
        sides = [self.get(value) for value in inputs]
        for value, side in zip(inputs, sides, strict=True):
            if side is None or not (side.is_uniform or _matrix(value) == _matrix(result)):
                return None
        if op == "Trilu":
            return sides[0] and _keep_one_side(node, sides[0])
        if op not in _ELEMENTWISE:
            return sides[0]
        assert result.dtype is not None
        with np.errstate(all="ignore"):
            pair = _ELEMENTWISE[op](*map(np.array, sides)).astype(result.dtype.numpy())
        return _triangle_in(pair.reshape(1, 2))

    def _compare_positions(self, op: str, left: ir.Value, right: ir.Value) -> Triangle | None:
        axes = self._counted_axis(left), self._counted_axis(right)
        if axes[0] is not None and op == "GreaterOrEqual" and self.get(right) == (0, 0):
            return Triangle(1, 1)
        if axes not in ((-2, -1), (-1, -2)):
            return None
        rows_and_columns = np.array([1, 0, 0]), np.array([0, 0, 1])
        below, on, above = COMPARISONS[op](*(rows_and_columns[axis] for axis in axes if axis))
        return Triangle(float(on), float(above)) if below == on else None


def _matrix(value: ir.Value) -> Dims:
    return (dims_of(value) or ())[-2:]


def _keep_one_side(trilu: ir.Node, source: Triangle) -> Triangle | None:
    offset = listed_elements(input_of(trilu, 1)) if input_of(trilu, 1) else [0]
    if attribute_of(trilu, "upper", 1):
        return Triangle(0, source.upper) if offset == [1] else None
    return Triangle(source.lower, 0) if offset == [0] else None


def _triangle_in(array: np.ndarray) -> Triangle | None:
    if not array.size or array.dtype.kind in "OSUc":
        return None
    matrices = np.atleast_2d(array)
    lower, upper = matrices[..., -1, 0].flat[0], matrices[..., 0, -1].flat[0]
    if array.dtype.kind in "iu" and max(abs(int(lower)), abs(int(upper))) > _LARGEST_EXACT:
        return None
    fits = matrices == np.where(np.tri(*matrices.shape[-2:], dtype=np.bool_), lower, upper)
    return Triangle(float(lower), float(upper)) if fits.all() else None
