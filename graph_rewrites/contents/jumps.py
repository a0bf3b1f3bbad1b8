"""Find the floats whose last digits decide something, so that fusion must round them as the model.

In fp16, `0.1 * 10` is 1. A fused node would carry 0.99976 into a Floor, and be off by a whole 1.
And where `a * a - b * b` is 0, a fused multiply-add leaves a last bit whose Sqrt may be NaN.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ...ops.spec.formulas import PREDICATES
from ...ops.spec.program import MAX_STEPS
from ..graph.values import FLOATS, attribute_of, input_of, is_op, scalar_of

_JUMPS = (
    *(op for op in PREDICATES if op != "IsNaN"),
    *("Ceil", "Floor", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"),
)
_PARTIAL = ("Acos", "Acosh", "Asin", "Atanh", "Log", "Sqrt")


def leads_to_a_jump(node: ir.Node, through: frozenset[str]) -> bool:
    """Whether it is an op whose result jumps, or these ops carry its result to a nearby one."""
    return any(map(_jumps, _reached(node, through)))


def leads_to_an_edge(node: ir.Node, through: frozenset[str]) -> bool:
    """The same for an op that is NaN past the edge of its domain."""
    return any(map(_is_partial, _reached(node, through)))


def _jumps(node: ir.Node) -> bool:
    return is_op(node, *_JUMPS) or (is_op(node, "Cast") and attribute_of(node, "to") not in FLOATS)


def _is_partial(node: ir.Node) -> bool:
    if is_op(node, "Pow"):
        exponent = scalar_of(input_of(node, 1))
        return exponent is None or not float(exponent.item()).is_integer()
    return is_op(node, *_PARTIAL)


def _reached(node: ir.Node, through: frozenset[str]) -> Iterator[ir.Node]:
    reached = [node]
    for each in reached:
        yield each
        for value in each.outputs if each.op_type in through else ():
            for reader, _ in value.uses() if value.dtype in FLOATS else ():
                if len(reached) == MAX_STEPS:
                    break
                if reader not in reached:
                    reached.append(reader)
