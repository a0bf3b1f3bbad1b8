"""Sums, means and extremes over any axes, as an op."""

from __future__ import annotations

from collections.abc import Sequence

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import Tensor
from ...spec.program import NO_STEPS, Program
from ...tile.programs import fused_epilogue, prologue_of
from ...tile.reduction import Kind, checked_axes, launch_reduce
from . import REDUCE


@register_op(REDUCE.name)
def reduce(
    plan: Plan,
    *inputs: Tensor,
    kind: Kind,
    axes: Sequence[int],
    prologues: Sequence[Program] = (),
    epilogue: Program = NO_STEPS,
) -> None:
    code, sources = prologue_of(prologues, inputs)
    shape = sources[0].shape
    reduced = checked_axes(axes, len(shape))
    kept_shape = tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
    with fused_epilogue(plan, kept_shape, epilogue) as result:
        launch_reduce(plan, kind, sources, result, code, tuned=True)
