"""Find the floats whose last digits decide something, so that fusion must round them as the model.

In fp16, `0.1 * 10` is 1. A fused node would carry 0.99976 into a Floor, and be off by a whole 1.
"""

from __future__ import annotations

import onnx_ir as ir

from ...ops.spec.formulas import PREDICATES
from ...ops.spec.program import MAX_STEPS
from ..graph.values import FLOATS, attribute_of, is_op

_JUMPS = (
    *(op for op in PREDICATES if op != "IsNaN"),
    *("Ceil", "Floor", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"),
)


def leads_to_a_jump(node: ir.Node, through: frozenset[str]) -> bool:
    """Whether it is an op whose result jumps, or these ops carry its result to a nearby one."""
    reached = [node]
    for each in reached:
        if is_op(each, *_JUMPS) or (is_op(each, "Cast") and attribute_of(each, "to") not in FLOATS):
            return True
        for value in each.outputs if each.op_type in through else ():
            for reader, _ in value.uses() if value.dtype in FLOATS else ():
                if len(reached) == MAX_STEPS:
                    break
                if reader not in reached:
                    reached.append(reader)
    return False
