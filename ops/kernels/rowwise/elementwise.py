"""Elementwise programs with no anchor, and layout changes."""

from __future__ import annotations

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import Tensor, broadcast_shapes
from ...spec.program import Program
from ...tile.elementwise import bind, launch_elementwise
from ...tile.epilogue import NO_CODE, Code
from ...tile.programs import operands_of
from . import ELEMENTWISE, LAYOUT_CHANGE


@register_op(ELEMENTWISE.name)
def elementwise(plan: Plan, *inputs: Tensor, epilogue: Program) -> None:
    operands = operands_of(epilogue, inputs)
    shape = broadcast_shapes(*(tensor.shape for tensor in operands))
    result = bind(plan.output(shape), Code(epilogue.lower(anchored=False)), operands)
    launch_elementwise(plan, result, tuned=True)


@register_op(LAYOUT_CHANGE.name)
def layout_change(plan: Plan, x: Tensor) -> None:
    """A plain copy. The node's views make it a transposition."""
    launch_elementwise(plan, bind(plan.output(x.shape, x.dtype), NO_CODE, [x]))
