"""The node that a custom node is built around, as its config and its body will describe it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.spec.node_format import View
from ...ops.spec.program import ANCHOR, Step, input_name, step_name
from ...ops.spec.traits import Traits, Use
from ..graph.builder import Builder
from ..graph.dims import rank_of
from ..graph.quantizers import FLOAT8S
from ..graph.values import FLOATS, input_of
from ..report import Refusal, require
from .description import Operand, Operation, Source, Spelling, stored_name
from .stand_ins import is_stand_in


@dataclass
class Anchor:
    op: Traits
    operands: list[Operand]
    attributes: dict[str, Any]
    args: list[Source]
    """What the standard node reads in the body."""
    overrides: dict[str, int] = field(default_factory=dict)
    """Attributes of the standard node whose work a view has taken over."""
    steps: list[Step] = field(default_factory=list)
    """The start of the epilogue, which the standard node computes itself: a bias, say."""
    earlier: dict[ir.Node, Operation] = field(default_factory=dict)
    """Other standard nodes that the anchor stands for, as the body runs them."""
    spelling: Spelling | None = None
    """What the body runs, if no standard node computes the anchor."""
    read_once: Container[int] = ()
    """The operands of which the kernel loads each element once, and so may as well compute it."""
    computed: Container[int] = ()
    """Those that are so small as well that it may do for them all that an elementwise node does."""

    @property
    def use(self) -> Use:
        values = [operand.value for operand in self.operands]
        assert values[0].dtype is not None
        shapes = [None if value.shape is None else value.shape.dims for value in values]
        return Use(self.attributes, shapes, values[0].dtype.numpy())

    @property
    def takes_prologue(self) -> bool:
        return self.op.takes_prologue(self.use)

    @property
    def loaded_operands(self) -> list[int]:
        """Those that may have a prologue."""
        return [
            *range(self.op.operands)[: len(self.operands)],
            *self.attributes.get("shortcut", ()),
        ]

    @property
    def dropped_axes(self) -> Sequence[int]:
        """The axes that a reduction keeps, and that its first steps take out."""
        return next((step.attributes["axes"] for step in self.steps if step.op == "Squeeze"), ())

    @property
    def result(self) -> str:
        return step_name(len(self.steps) - 1) if self.steps else ANCHOR

    def add_operand(self, value: ir.Value, view: View | None = None) -> int:
        self.operands.append(Operand(value, view))
        return len(self.operands) - 1

    def operation(self, node: ir.Node, further: Sequence[str] = ()) -> Operation:
        attributes = [
            ir.AttrInt64(name, self.overrides[name]) if name in self.overrides else attribute
            for name, attribute in node.attributes.items()
        ]
        op_type = self.spelling or node.op_type
        return Operation(self.result, op_type, tuple(self.args), tuple(attributes), tuple(further))


def anchor_on(op: Traits, node: ir.Node, count: int, dtypes: tuple[ir.DataType, ...]) -> Anchor:
    """An anchor on the node's first `count` inputs, whose types it checks."""
    anchor = Anchor(op, [], {}, [])
    for index in range(count):
        value = input_of(node, index)
        if value is None:
            raise Refusal(f"input {index} is missing")
        if value.dtype is None or node.outputs[0].dtype is None:
            raise Refusal("its element type is unknown")
        require(value.dtype in dtypes, f"there is no kernel for {value.dtype.numpy()}")
        anchor.args.append(input_name(anchor.add_operand(value)))
    return anchor


def factor_types(node: ir.Node) -> tuple[ir.DataType, ...]:
    """Those of a Conv or a MatMul. Only a stand-in has 8-bit floats."""
    return FLOAT8S if is_stand_in(node) else FLOATS


def with_float8s(anchor: Anchor, node: ir.Node) -> Anchor:
    if is_stand_in(node):
        anchor.spelling = _InFp32(node.op_type, plain_attributes(node))
    return anchor


def plain_attributes(node: ir.Node) -> tuple[tuple[str, Any], ...]:
    """For a spelling, which must be hashable."""
    return tuple((name, attribute.value) for name, attribute in node.attributes.items())


@dataclass(frozen=True)
class _InFp32:
    op_type: str
    attributes: tuple[tuple[str, Any], ...]

    def write(self, op: Builder, *inputs: ir.Value) -> ir.Value:
        factors = (op.Cast(x, to=ir.DataType.FLOAT) for x in inputs)
        return op(self.op_type, *factors, **dict(self.attributes))


def with_one_sign(anchor: Anchor, node: ir.Node) -> Anchor:
    """ONNX Runtime's product of uint8 by int8 saturates on some CPUs, so no body has one."""
    if [x.dtype for x in node.inputs[:2] if x] == [ir.DataType.UINT8, ir.DataType.INT8]:
        has_zero = input_of(node, 2) is not None
        anchor.spelling = _Signed(node.op_type, plain_attributes(node), has_zero, anchor.spelling)
    return anchor


@dataclass(frozen=True)
class _Signed:
    op_type: str
    attributes: tuple[tuple[str, Any], ...]
    has_zero: bool
    spelling: Spelling | None

    def write(self, op: Builder, *inputs: ir.Value) -> ir.Value | Sequence[ir.Value]:
        def moved_down(unsigned: ir.Value) -> ir.Value:
            less = op.Sub(op.Cast(unsigned, to=ir.DataType.INT32), np.array(128, np.int32))
            return op.Cast(less, to=ir.DataType.INT8)

        x, w, *zeros = inputs
        zero = moved_down(zeros.pop(0)) if self.has_zero else op.constant(np.array(-128, np.int8))
        signed = moved_down(x), w, zero, *zeros
        if self.spelling:
            return self.spelling.write(op, *signed)
        return op(self.op_type, *signed, **dict(self.attributes))


def with_zero_points(anchor: Anchor, node: ir.Node, *vector_views: View | None) -> Anchor:
    indices: list[int | None] = []
    for position, vector_view in enumerate(vector_views, start=2):
        point = input_of(node, position)
        if point is None:
            indices.append(None)
            anchor.args.append(None)
            continue
        require(point.shape is not None, "the rank of a zero point is unknown")
        is_vector = rank_of(point) == 1
        index = anchor.add_operand(point, vector_view if is_vector else None)
        indices.append(index)
        anchor.args.append(stored_name(index) if is_vector else input_name(index))
    if indices != [None, None]:
        anchor.attributes["zero_points"] = indices
    return anchor
