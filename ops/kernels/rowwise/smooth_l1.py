"""The smooth L1 loss and its gradient, as programs for the elementwise and reduction kernels."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from ...maps.evaluation import Evaluation, Lowered
from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.sizes import surely_same
from ...planning.tensor import FLOATS, Shape, Tensor, broadcast_shapes, require_dtype
from ...spec.program import Program, Step
from ...tile.elementwise import launch_elementwise
from ...tile.epilogue import Result
from ...tile.reduction import launch_reduce

Reduction = Literal["none", "mean", "sum"]

_DIFFERENCE = Step("Sub", ("input0", "input1"))
_LEAST_BETA = 2.0**-126
"""A smaller one gives L1: its reciprocal overflows fp32, and zero times that would be NaN."""


@register_op("SmoothL1Loss")
def smooth_l1_loss(
    plan: Plan, x: Tensor, target: Tensor, *, beta: float = 1.0, reduction: Reduction = "mean"
) -> None:
    shape = _checked_shape(x, target, beta)
    steps = [_DIFFERENCE, Step("Abs", ("step0",))]
    if beta >= _LEAST_BETA:
        steps += [
            Step("Less", ("step1", beta)),
            Step("Mul", ("step1", 0.5 / beta)),
            Step("Mul", ("step3", "step1")),
            Step("Sub", ("step1", 0.5 * beta)),
            Step("Where", ("step2", "step4", "step5")),
        ]
    code, operands = _lowered(steps, shape, x, target)
    if reduction == "none":
        launch_elementwise(plan, Result(plan.output(shape, x.dtype), code, operands), tuned=True)
    else:
        total = Result(plan.output((), x.dtype).view(*[None] * len(shape)))
        launch_reduce(plan, reduction, operands, total, code, tuned=True)


@register_op("SmoothL1LossGrad")
def smooth_l1_loss_grad(
    plan: Plan,
    dy: Tensor,
    x: Tensor,
    target: Tensor,
    *,
    beta: float = 1.0,
    reduction: Reduction = "mean",
) -> None:
    """The gradient with respect to `x`, summed over the axes along which `x` was broadcast."""
    shape = _checked_shape(x, target, beta)
    require_dtype("dy", dy, [x.dtype])
    if reduction != "none" and dy.size != 1:
        raise ValueError(f"dy has shape {list(dy.shape)}, but a reduced loss is a scalar")
    if beta >= _LEAST_BETA:
        steps = [_DIFFERENCE, Step("Mul", ("step0", 1 / beta)), Step("Clip", ("step1", -1.0, 1.0))]
    else:
        steps = [_DIFFERENCE, Step("Sign", ("step0",))]
    steps.append(Step("Mul", (f"step{len(steps) - 1}", "input2")))
    if reduction == "mean":
        # One division by the run-time count, so that a new batch size needs no new kernel.
        scalar, dy = dy, plan.scratch(dy.shape, np.float32)
        launch_reduce(plan, "mean", [scalar], Result(dy), divisor=math.prod(shape))
    code, operands = _lowered(steps, shape, x, target, dy)
    dx = plan.output(x.shape, x.dtype).view(*[None] * (len(shape) - x.ndim), *range(x.ndim))
    if surely_same(dx.shape, shape):
        launch_elementwise(plan, Result(dx, code, operands), tuned=True)
    else:
        launch_reduce(plan, "sum", operands, Result(dx), code, tuned=True)


def _lowered(steps: list[Step], shape: Shape, *inputs: Tensor) -> Lowered:
    evaluation = Evaluation(Program(tuple(steps)), [x.broadcast_to(shape) for x in inputs])
    return evaluation.lowered(evaluation.results)


def _checked_shape(x: Tensor, target: Tensor, beta: float) -> Shape:
    if not 0 <= beta < math.inf:
        raise ValueError(f"attribute 'beta' must be finite and not negative, but is {beta}")
    require_dtype("x", x, FLOATS)
    require_dtype("target", target, [x.dtype])
    return broadcast_shapes(x.shape, target.shape)
