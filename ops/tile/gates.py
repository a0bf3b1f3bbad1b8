"""A gated product: a tile holds some columns of one part, and then their partners."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import triton
import triton.language as tl

from ..maps.indices import ZERO, Condition
from ..maps.mapped import Mapped, Position, read
from ..planning.plan import Plan
from ..planning.tensor import Tensor
from ..spec.code import Expr
from .elementwise import launch_elementwise
from .epilogue import Result
from .reduction import partial_sums, summed_in_parts


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Left and right. In the tensor cores' layout each thread holds both, so nothing moves."""
    return tl.split(tl.permute(tl.reshape(tile, tile.shape[0], 2, tile.shape[1] // 2), 0, 2, 1))


@contextmanager
def split_result(plan: Plan, result: Result, splits: int) -> Iterator[Result]:
    """As `summed_in_parts`. A gate needs whole sums, so it is then left to the second launch."""
    if splits == 1 or not result.gate:
        with summed_in_parts(plan, result, splits) as part:
            yield part
        return
    *rows, width = result.output.shape
    partials = partial_sums(plan, splits, (*rows, 2 * width))
    yield Result(partials)
    sums = map(_summed, result.gate.parts(partials, partials.ndim - 1))
    launch_elementwise(plan, replace(result, operands=(*sums, *result.operands), gate=None))


def _summed(x: Tensor) -> Mapped:
    """Along its first axis."""

    def element(at: Position, mask: Condition) -> Expr:
        terms = (read(x, (ZERO + i, *at), mask) for i in range(x.shape[0]))
        return functools.reduce(operator.add, terms)

    return Mapped(x.shape[1:], x.dtype, element, is_computed=True)
