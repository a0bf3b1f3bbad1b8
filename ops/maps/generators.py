"""The ONNX ops whose elements follow from their positions, such as those that make masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..planning.sizes import ceil_div, most
from ..spec.code import Expr, constant, typed
from ..spec.typed_steps import type_named
from .indices import Condition
from .mapped import Mapped, Position, Source, computed, is_computed, read, select
from .movements import movement


@movement("Range")
def _range(*, start: int, limit: int, delta: int, type: str) -> Source:
    dtype = type_named(type)
    if delta == 0 or dtype.kind != "i":
        raise ValueError("a Range needs signed integers, and a delta other than 0")
    length = limit - start if delta > 0 else start - limit
    count = length if abs(delta) == 1 else ceil_div(length, abs(delta))

    def element(at: Position, mask: Condition) -> Expr:
        # The zero makes a tile of what may be one of the kernel's arguments.
        return Expr(typed("add", dtype), (at[0] * delta + start).expr, 0)

    return computed((most(count, 0),), dtype, element).simplified()


@movement("ConstantOfShape")
def _constant_of_shape(*, shape: Sequence[int], value: int | float, type: str) -> Source:
    if any(n < 0 for n in shape):
        raise ValueError(f"the shape {list(shape)} has a negative size")
    dtype = type_named(type)
    return Mapped(tuple(shape), dtype, lambda at, mask: constant(value, dtype)).simplified()


@movement("Trilu")
def _trilu(x: Source, *, k: int = 0, upper: bool = True) -> Source:
    if x.ndim < 2:
        raise ValueError(f"shape {list(x.shape)} has no triangle")

    def element(at: Position, mask: Condition) -> Expr:
        diagonal = at[-1] + at[-2] * -1
        inside = diagonal.at_least(k) if upper else diagonal.below(k + 1)
        return select(inside, mask, functools.partial(read, x, at), constant(0, x.dtype), x.dtype)

    return Mapped(x.shape, x.dtype, element, is_computed(x)).simplified()
