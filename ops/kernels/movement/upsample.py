"""Nearest-neighbour upsampling by whole factors, which is a broadcast into split axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import FLOATS, Tensor, require_dtype
from ...spec.node_format import MAX_FACTOR
from ...spec.program import NO_STEPS, Program
from ...tile.elementwise import launch_elementwise
from ...tile.programs import fused_epilogue
from . import UPSAMPLE


@register_op(UPSAMPLE.name)
def upsample(
    plan: Plan, x: Tensor, *operands: Tensor, factors: Sequence[int], epilogue: Program = NO_STEPS
) -> None:
    require_dtype("the input", x, FLOATS)
    if len(factors) != x.ndim or not all(0 < factor <= MAX_FACTOR for factor in factors):
        raise ValueError(
            f"attribute 'factors' is {list(factors)}, not {x.ndim} numbers from 1 to {MAX_FACTOR}"
        )
    shape = tuple(size * factor for size, factor in zip(x.shape, factors, strict=True))

    def in_repeats(tensor: Tensor) -> Tensor:
        """Each axis as two: the input's, and the repeats of one of its elements."""
        sizes = (n for pair in zip(x.shape, factors, strict=True) for n in pair)
        strides = (n for s, f in zip(tensor.strides, factors, strict=True) for n in (s * f, s))
        return replace(tensor, shape=tuple(sizes), strides=tuple(strides))

    with fused_epilogue(plan, shape, epilogue) as result:
        result = result.map(in_repeats)
        repeated = x.view(*(each for axis in range(x.ndim) for each in (axis, None)))
        operands = (repeated.broadcast_to(result.output.shape), *result.operands)
        launch_elementwise(plan, replace(result, operands=operands), tuned=True)
