"""Programs with no anchor: elementwise chains, and every copy."""

from __future__ import annotations

from ...maps.evaluation import Evaluation
from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import Tensor
from ...spec.migration import RETIRED
from ...spec.program import Program
from ...tile.programs import launch_program, outputs_of
from . import ELEMENTWISE


def elementwise(plan: Plan, *inputs: Tensor, epilogue: Program) -> None:
    evaluation = Evaluation(epilogue, inputs)
    with outputs_of(plan, evaluation) as outputs:
        launch_program(plan, evaluation, outputs, tuned=True)


for name in (ELEMENTWISE.name, *RETIRED):
    register_op(name)(elementwise)
