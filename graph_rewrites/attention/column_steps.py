"""Steps that treat each column of a product by itself, and those of several products as one.

A bias is such a step. So are those that turn an integer product's sums into floats or into bytes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import dims_of
from ..graph.quantizers import is_quantizer, parameter_shape
from ..graph.values import attribute_key, constant_of, given_inputs, is_op, sole_reader
from ..nodes.elementwise import is_step
from ..nodes.stand_ins import is_stand_in

_DEEPEST = 2
"""Of the steps that make another's argument, such as the product of two scales."""


@dataclass(frozen=True)
class ColumnStep:
    op_type: str
    args: tuple[ColumnStep | ir.Value | None, ...]
    """None is the product so far. Values are scalars, or constants with an element for a column."""
    node: ir.Node | None = field(default=None, compare=False)
    """A Gemm's bias has none."""

    @classmethod
    def after(cls, x: ir.Value) -> ColumnStep | None:
        """The one reader of a value, if it is such a step."""
        node = sole_reader(x)
        return _step(node, x, _DEEPEST) if node else None

    @property
    def is_bias(self) -> bool:
        return self.op_type == "Add" and self.args[0] is None and _is_constant(self.args[1])

    @property
    def form(self) -> Hashable:
        """Steps of one form differ only in their constants."""
        assert self.node is not None
        dtype = self.node.outputs[0].dtype
        if is_quantizer(self.node):  # Its zero point may be omitted, and its axis is the last.
            return self.op_type, dtype, _form_of(self.args[1])
        return self.op_type, dtype, attribute_key(self.node), *map(_form_of, self.args)


def _form_of(arg: ColumnStep | ir.Value | None) -> Hashable:
    if isinstance(arg, ColumnStep):
        return arg.form
    return arg.dtype if arg and _is_constant(arg) else arg


def is_column_constant(value: ir.Value, product: ir.Value) -> bool:
    dims, own = dims_of(product) or (), dims_of(value)
    return constant_of(value) is not None and bool(dims) and own in ((), (1,), dims[-1:])


def _is_constant(arg: ColumnStep | ir.Value | None) -> bool:
    return isinstance(arg, ir.Value) and constant_of(arg) is not None


def _step(node: ir.Node, x: ir.Value, depth: int) -> ColumnStep | None:
    if not is_step(node) or is_stand_in(node):
        return None
    inputs = given_inputs(node)
    if is_quantizer(node):
        is_fixed = all(is_column_constant(each, x) for each in inputs[1:])
        if inputs[0] is not x or not is_fixed or parameter_shape(node) not in ((), (-1,)):
            return None
    elif not is_op(node, "Add", "Cast", "Div", "Mul", "Sub"):
        return None
    if is_op(node, "Add", "Mul"):
        inputs.sort(key=lambda each: (each is not x, _is_constant(each)))

    def argument(value: ir.Value) -> ColumnStep | ir.Value | None:
        source = value.producer()
        if source and depth and sole_reader(value) and (step := _step(source, x, depth - 1)):
            return step
        return value if is_column_constant(value, x) or dims_of(value) == () else None

    args = tuple(None if each is x else argument(each) for each in inputs)
    is_complete = args.count(None) == inputs.count(x)
    return ColumnStep(node.op_type, args, node) if is_complete else None


def nodes_of(steps: Sequence[ColumnStep | ir.Value | None]) -> Iterator[ir.Node]:
    for step in steps:
        if isinstance(step, ColumnStep):
            yield from filter(None, [step.node, *nodes_of(step.args)])


def joined_step(
    op: Inserter, x: ir.Value, steps: Sequence[ColumnStep | None], widths: Sequence[int]
) -> ir.Value:
    """One step on products that lie side by side in `x`. Only a bias may be missing."""
    first = max(filter(None, steps), key=lambda step: len(step.args))
    args: list[ir.Value] = []
    for index, arg in enumerate(first.args):
        parts = [step.args[index] if step and index < len(step.args) else None for step in steps]
        if isinstance(arg, ColumnStep):
            inner = [part if isinstance(part, ColumnStep) else None for part in parts]
            args.append(joined_step(op, x, inner, widths))
        elif _is_constant(arg):
            values = [part if isinstance(part, ir.Value) else None for part in parts]
            args.append(joined_constant(op, values, widths))
        else:
            args.append(arg or x)
    attributes = dict(first.node.attributes) if first.node else {}
    is_per_axis = {"axis": -1} if is_quantizer(first.node) else {}
    result = op(first.op_type, *args, **attributes | is_per_axis)
    result.type = first.node.outputs[0].type if first.node else x.type
    shapes = (each.shape for each in args if each.shape is not None)
    result.shape = x.shape if x in args else max(shapes, key=len)
    return result


def joined_constant(
    op: Inserter, values: Sequence[ir.Value | None], widths: Sequence[int]
) -> ir.Value:
    """With zeros for each that is missing, or else one number, which a kernel has as a literal."""

    def make() -> ir.Value:
        arrays = list(map(constant_of, values))
        zero = next(np.zeros((), array.dtype) for array in arrays if array is not None)
        pairs = zip(arrays, widths, strict=True)
        parts = [np.broadcast_to(zero if array is None else array, n) for array, n in pairs]
        vector = np.concatenate(parts)
        return op.constant(vector[:1] if (vector == vector[0]).all() else vector)

    return op.once((*values, *widths), make)
