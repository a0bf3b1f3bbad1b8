"""The ONNX ops that read at computed indices: lookups, and interpolation between elements.

An index that comes from data is checked before it is used. Out of range it gives 0, as on ONNX
Runtime's CUDA provider. Coordinates are computed as ONNX Runtime does, in fp32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ..planning.sizes import exact_quotient, is_unit, scaled, surely_divides
from ..planning.tensor import Shape
from ..spec.code import Expr, Operand, constant
from ..spec.formulas import divide, floor, maximum, minimum, rint, where
from .indices import Condition, Index, Variable, both, number
from .mapped import Mapped, Position, Source, computed, is_computed, moved, read, select, with_item
from .movements import checked_axis, folded, movement

_FP32 = np.dtype(np.float32)
_FARTHEST = 2**29
"""A coordinate from data is held within this, so that arithmetic on it fits 32 bits."""

Coordinates = Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
]
Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["ceil", "floor", "round_prefer_ceil", "round_prefer_floor", "simple"]


def _looked_up(x: Source, spot: Sequence[Index | Expr], mask: Condition) -> Expr:
    """The element at a position in which each `Expr` is data, and may count from the end."""
    position, inside = [], list[Condition]([x.size > 0])
    for index, size in zip(spot, x.shape, strict=True):
        if isinstance(index, Expr):
            wrapped = Expr("add.int64", index, number(size))
            index = Expr("where.int64", Expr("less.int64", index, 0), wrapped, index)
            inside.append(Expr("less.uint64", index, number(size)))
            index = Index.within(size, index)
        position.append(index)
    element = functools.partial(read, x, tuple(position))
    return select(both(*inside), mask, element, constant(0, x.dtype), x.dtype)


def _require_indices(indices: Source) -> None:
    if indices.dtype.kind != "i":
        raise ValueError(f"indices must be signed integers, not {indices.dtype}")


@movement("Gather")
def _gather(x: Source, indices: Source, *, axis: int = 0) -> Source:
    _require_indices(indices)
    axis = checked_axis(axis, x.ndim)
    end = axis + indices.ndim

    def element(at: Position, mask: Condition) -> Expr:
        index = read(indices, at[axis:end], mask)
        return _looked_up(x, (*at[:axis], index, *at[end:]), mask)

    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return Mapped(shape, x.dtype, element, is_computed(x)).simplified()


@movement("GatherElements")
def _gather_elements(x: Source, indices: Source, *, axis: int = 0) -> Source:
    _require_indices(indices)
    axis = checked_axis(axis, x.ndim)
    others = zip(with_item(indices.shape, axis, 0), x.shape, strict=False)
    if indices.ndim != x.ndim or any(taken > size for taken, size in others):
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")

    def element(at: Position, mask: Condition) -> Expr:
        return _looked_up(x, with_item(at, axis, read(indices, at, mask)), mask)

    return Mapped(indices.shape, x.dtype, element, is_computed(x)).simplified()


@movement("GatherND")
def _gather_nd(x: Source, indices: Source, *, batch_dims: int = 0) -> Source:
    _require_indices(indices)
    outer, length = indices.ndim - 1, int(indices.shape[-1]) if indices.ndim else 0
    fits = 0 <= batch_dims <= outer and 0 < length <= x.ndim - batch_dims
    if not fits or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")

    def element(at: Position, mask: Condition) -> Expr:
        named = (read(indices, (*at[:outer], Index({}, n)), mask) for n in range(length))
        return _looked_up(x, (*at[:batch_dims], *named, *at[outer:]), mask)

    shape = (*indices.shape[:-1], *x.shape[batch_dims + length :])
    return Mapped(shape, x.dtype, element, is_computed(x)).simplified()


def _whole(coordinate: Expr) -> Index:
    """A float with no fraction. NaN goes far outside, like any coordinate that is too large."""
    held = minimum(where(coordinate > -_FARTHEST, coordinate, -_FARTHEST), _FARTHEST)
    return Index({Variable(Expr("copy.int32", held), -_FARTHEST, _FARTHEST): 1})


def _taps(coordinate: Expr, mode: Mode, a: float) -> list[tuple[Index, Expr]]:
    """The elements that a linear or cubic interpolation mixes, and their weights."""
    first = floor(coordinate)
    index, t = _whole(first), coordinate - first
    if mode == "linear":
        return [(index, 1.0 - t), (index + 1, t)]

    def near(d: Expr) -> Expr:
        return ((a + 2) * d - (a + 3)) * d * d + 1.0

    def far(d: Expr) -> Expr:
        return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a

    weights = far(t + 1.0), near(t), near(1.0 - t), far(2.0 - t)
    return [(index + shift, weight) for shift, weight in enumerate(weights, start=-1)]


def _sum(terms: Sequence[Expr]) -> Expr:
    return functools.reduce(Expr.__add__, terms)


def _scaled(size: int, scale: float) -> int:
    if scale.is_integer() and size * int(scale) < 2**24:
        return size * int(scale)
    return scaled(size, scale)


@movement("Resize")
def _resize(
    x: Source,
    *,
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    mode: Mode = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
) -> Source:
    """One axis after another. "simple" is how opsets before 11 round."""
    is_valid = all(0 < scale < 2**31 for scale in scales) and all(n >= 0 for n in sizes)
    if len(scales) + len(sizes) != x.ndim or (scales and sizes) or not is_valid:
        raise ValueError(f"shape {list(x.shape)} cannot be resized by {list(scales or sizes)}")
    shape = tuple(sizes or map(_scaled, x.shape, scales))
    if math.prod(shape) and not x.size:
        raise ValueError(f"the empty shape {list(x.shape)} cannot be resized to {list(shape)}")
    if shape == x.shape or not math.prod(shape):
        return moved(x, shape, lambda at: at)
    for axis in reversed(range(x.ndim)):
        scale = scales[axis] if scales else None
        along = _Axis(x.shape[axis], shape[axis], scale, coordinate_transformation_mode)
        if is_unit(along.size) and mode != "cubic":
            x = x.broadcast_to(with_item(x.shape, axis, along.resized))
        elif along.is_kept:
            continue
        elif mode == "nearest":
            x = _nearest(x, axis, along, nearest_mode)
        else:
            x = _interpolated(x, axis, along, mode, cubic_coeff_a, exclude_outside)
    return x


class _Axis:
    """Where along the input each element of a resized axis lies."""

    def __init__(self, size: int, resized: int, scale: float | None, rule: Coordinates) -> None:
        self.size, self.resized, self.rule = size, resized, rule
        self.is_kept = scale == 1 if scale else resized == size
        self.factor = scale
        self.scale: Operand = scale or divide(number(resized), number(size))

    def coordinate(self, index: Index) -> Expr:
        x = Expr("copy", index.expr)
        if self.rule in ("align_corners", "pytorch_half_pixel") and self.resized == 1:
            return constant(0.0)
        if self.rule == "align_corners":
            return divide(x * number(self.size - 1), number(self.resized - 1))
        if self.rule == "asymmetric":
            return divide(x, self.scale)
        centre = divide(x + 0.5, self.scale)
        if self.rule == "half_pixel_symmetric":
            covered = divide(number(self.resized), number(self.size) * self.scale)
            centre = number(self.size) * 0.5 * (1.0 - covered) + centre
        return centre if self.rule == "tf_half_pixel_for_nn" else centre - 0.5

    def repeats(self, rounding: Rounding) -> bool:
        """Whether the nearest element is `index // factor`."""
        factor, resized = self.factor, self.resized
        is_whole = factor.is_integer() if factor else surely_divides(self.size, resized)
        if not is_whole or resized >= 2**20:
            return False
        if self.rule in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"):
            return rounding.startswith("round")
        return self.rule != "align_corners" and rounding in ("floor", "simple")


def _nearest(x: Source, axis: int, along: _Axis, rounding: Rounding) -> Source:
    if rounding == "simple" and (along.factor < 1 if along.factor else along.resized < along.size):
        rounding = "ceil"

    def nearest(index: Index) -> Index:
        if along.repeats(rounding):
            return index // exact_quotient(along.resized, along.size)
        coordinate = along.coordinate(index)
        first = floor(coordinate)
        if rounding not in ("floor", "simple"):
            rest, limit = coordinate - first, 0.0 if rounding == "ceil" else 0.5
            first += rest >= limit if rounding == "round_prefer_ceil" else rest > limit
        return folded(_whole(first), along.size, "edge")

    shape = with_item(x.shape, axis, along.resized)
    return moved(x, shape, lambda at: with_item(at, axis, nearest(at[axis])))


def _interpolated(
    x: Source, axis: int, along: _Axis, mode: Mode, a: float, exclude_outside: bool
) -> Source:
    def element(at: Position, mask: Condition) -> Expr:
        coordinate = along.coordinate(at[axis])
        if mode == "linear":
            coordinate = minimum(maximum(coordinate, 0.0), number(along.size - 1))
        taps = _taps(coordinate, mode, a)
        if exclude_outside and mode == "cubic":
            taps = [(i, where(both(i.at_least(0), i.below(along.size)), w, 0.0)) for i, w in taps]
            total = _sum([weight for _, weight in taps])
            taps = [(i, divide(weight, total)) for i, weight in taps]
        spots = [with_item(at, axis, folded(i, along.size, "edge")) for i, _ in taps]
        return _sum([w * read(x, spot, mask) for spot, (_, w) in zip(spots, taps, strict=True)])

    return computed(with_item(x.shape, axis, along.resized), _FP32, element).simplified()


@movement("GridSample")
def _grid_sample(
    x: Source,
    grid: Source,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> Source:
    sides: Shape = x.shape[2:]
    if (
        not 0 < len(sides) <= 3
        or grid.ndim != x.ndim
        or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(sides))
    ):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit {list(x.shape)}")
    if not all(0 < side < _FARTHEST for side in sides):
        raise ValueError(f"shape {list(x.shape)} has nothing to sample, or too long a side")
    fold = "edge" if padding_mode == "border" else "reflect" if align_corners else "symmetric"

    def taps_along(side: int, unit: Expr) -> list[tuple[Index, Operand]]:
        if align_corners:
            coordinate = (unit + 1.0) * 0.5 * number(side - 1)
        else:
            coordinate = ((unit + 1.0) * number(side) - 1.0) * 0.5
        if mode == "nearest":
            return [(_whole(rint(coordinate)), 1.0)]
        return [*_taps(coordinate, "linear" if "linear" in mode else "cubic", -0.75)]

    def element(at: Position, mask: Condition) -> Expr:
        components = (Index({}, len(sides) - 1 - axis) for axis in range(len(sides)))
        units = (read(grid, (at[0], *at[2:], component), mask) for component in components)
        taps = list(map(taps_along, sides, units))

        def mixed(*spot: Index) -> Expr:
            if len(spot) < len(sides):
                return _sum([mixed(*spot, index) * weight for index, weight in taps[len(spot)]])
            pairs = list(zip(spot, sides, strict=True))
            if padding_mode != "zeros":
                return read(x, (*at[:2], *(folded(i, side, fold) for i, side in pairs)), mask)
            inside = both(*(both(i.at_least(0), i.below(side)) for i, side in pairs))
            position = (*at[:2], *(Index.within(side, i.expr) for i, side in pairs))
            return select(inside, mask, functools.partial(read, x, position), constant(0), x.dtype)

        return mixed()

    return computed((*x.shape[:2], *grid.shape[1:-1]), _FP32, element).simplified()
