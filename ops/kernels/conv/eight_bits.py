"""Which convolutions of 8-bit factors are better done in fp16."""

from __future__ import annotations

import math
from dataclasses import replace

from ...maps.mapped import Source
from ...planning.plan import Plan
from ...planning.tensor import BYTES, Tensor
from ...tile.epilogue import Result
from ...tile.tensor_core import ZeroPoints, multiplies_float8
from ...tile.widening import widened
from . import IMAGE_CHANNELS

_NARROW_GROUP = 16
EXACT_TERMS = 256
"""fp32 holds any sum of so many products of bytes."""


def are_by_channel(zero_points: ZeroPoints) -> bool:
    """Whether no pixel has zero points of its own. They have a channels-last result's axes."""
    return not any(any(zero.strides[:-1]) for zero in zero_points if zero)


def in_fp16(
    plan: Plan, x: Source, w: Tensor, zero_points: ZeroPoints, result: Result
) -> list[Tensor]:
    """Copies of both less their zero points, or none.

    A first layer and narrow groups have too few channels for a vector of bytes, and fp16 has
    kernels for them. Depthwise layers convert as they load.
    """
    is_first, is_grouped = x.shape[1] <= IMAGE_CHANNELS, x.shape[1] > w.shape[1]
    if w.dtype in BYTES:
        is_thin = 1 < w.shape[1] <= _NARROW_GROUP if is_grouped else is_first
        is_exact = result.takes_floats or math.prod(w.shape[1:]) <= EXACT_TERMS
        if not (is_thin and is_exact and are_by_channel(zero_points)):
            return []
    elif multiplies_float8(plan.device) and not (is_first or is_grouped):
        return []
    x_zero, w_zero = zero_points
    if x_zero and x_zero.strides[-1]:
        raise ValueError("the first input's zero point varies along the output's columns")
    units = (1,) * (w.ndim - 1)
    return widened(
        plan,
        (
            x,
            x_zero and replace(x_zero, shape=(), strides=()),
            range(x.ndim) if is_first else (0, *range(2, x.ndim), 1),
        ),
        (
            w,
            w_zero
            and replace(w_zero, shape=(w.shape[0], *units), strides=(w_zero.strides[-1], *units)),
            w.memory_order,
        ),
    )
