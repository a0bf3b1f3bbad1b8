"""LayerNorm, RMSNorm, InstanceNorm and GroupNorm, as one op over any axes."""

from __future__ import annotations

from collections.abc import Sequence

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import Tensor
from ...spec.code import NO_CODE, Code
from ...spec.program import NO_STEPS, Program
from ...tile.programs import after_anchor, fused_epilogue, prologue_of
from ...tile.reduction import checked_axes
from . import LAYER_NORM
from .normalise import launch_normalise
from .statistics import Kind


@register_op(LAYER_NORM.name)
def layer_norm(
    plan: Plan,
    *inputs: Tensor,
    axis: int = -1,
    axes: Sequence[int] = (),
    groups: int = 1,
    epsilon: float = 1e-5,
    centred: bool = True,
    factor: Program = NO_STEPS,
    prologues: Sequence[Program] = (),
    epilogue: Program = NO_STEPS,
) -> None:
    """Normalise over `axes`, or else from `axis` on. The epilogue has the scale and the bias.

    The first of those axes is cut into `groups`. Unless `centred`, no mean is subtracted.
    """
    prologue = prologue_of(prologues, inputs)
    shape = prologue.operands[0].shape
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"attribute 'axis' is {axis}, which does not fit rank {len(shape)}")
    over = checked_axes(axes or range(axis % len(shape), len(shape)), len(shape))
    if groups < 1 or shape[min(over)] % groups:
        raise ValueError(f"attribute 'groups' is {groups}, and does not divide {shape[min(over)]}")
    code = _code_of(plan, factor) if factor else NO_CODE
    with fused_epilogue(plan, shape, epilogue) as result:
        kind: Kind = "standard" if centred else "rms"
        launch_normalise(
            plan, kind, prologue, result, over, groups=groups, epsilon=epsilon, factor=code
        )


def _code_of(plan: Plan, factor: Program) -> Code:
    is_unary = not factor.inputs and all(step.is_elementwise for step in factor.steps)
    if not is_unary or not (lowered := after_anchor(plan, factor, ()).lowered_after_anchor()):
        raise ValueError("attribute 'factor' must be elementwise, and read only its anchor")
    return lowered.code
