"""Softmax and its logarithm, over any axes."""

from __future__ import annotations

from collections.abc import Sequence

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import Tensor
from ...spec.program import NO_STEPS, Program
from ...tile.programs import fused_epilogue, prologue_of
from ...tile.reduction import checked_axes
from . import SOFTMAX
from .normalise import launch_normalise


@register_op(SOFTMAX.name)
def softmax(
    plan: Plan,
    *inputs: Tensor,
    axes: Sequence[int],
    log: bool = False,
    prologues: Sequence[Program] = (),
    epilogue: Program = NO_STEPS,
) -> None:
    prologue = prologue_of(prologues, inputs)
    shape = prologue.operands[0].shape
    over = checked_axes(axes, len(shape))
    if not over:
        raise ValueError("attribute 'axes' is empty")
    with fused_epilogue(plan, shape, epilogue) as result:
        launch_normalise(plan, "log_softmax" if log else "softmax", prologue, result, over)
