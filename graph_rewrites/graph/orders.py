"""The order in which a value's elements would lie in memory, followed through reshapes.

A layout cannot say that one axis holds both the innermost and the outermost part of a tensor, as it
does halfway through a chain that cuts an image into patches. An order can.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .dims import Dim, Dims, exact_quotient, product
from .layouts import Layout, axis_last, inverse


class _Part(NamedTuple):
    """Of an axis."""

    size: Dim
    place: tuple[int, ...]
    """The greater, the further inside."""


@dataclass(frozen=True)
class Order:
    axes: Sequence[Sequence[_Part]]
    """Each as its parts, from the outermost."""

    @classmethod
    def of(cls, layout: Layout, dims: Dims) -> Order:
        return cls([[_Part(dim, (place,))] for dim, place in zip(dims, layout, strict=True)])

    @property
    def layout(self) -> Layout:
        """Where axes were merged, no layout may be this order, and only the innermost is kept."""
        axes = sorted(range(len(self.axes)), key=lambda axis: self.axes[axis][-1].place)
        if all(len(parts) == 1 for parts in self.axes):
            return inverse(axes)
        innermost = next(axis for axis in reversed(axes) if self.axes[axis][-1].size != 1)
        return axis_last(innermost, len(axes))

    def transposed(self, perm: Sequence[int]) -> Order:
        return Order([self.axes[axis] for axis in perm])

    def resized(self, dims: Dims) -> Order:
        """An axis that changes its size becomes one part."""
        return Order(
            [
                axis if product(part.size for part in axis) == dim else [_Part(dim, axis[-1].place)]
                for axis, dim in zip(self.axes, dims, strict=True)
            ]
        )

    def reshaped(self, dims: Dims) -> Order:
        """Sizes are matched from both ends. The axes in between share the innermost place left."""
        parts = [part for axis in self.axes for part in axis if part.size != 1]
        inner = _take(parts, dims[::-1], end=-1)[::-1]
        outer = _take(parts, dims[: len(dims) - len(inner)], end=0)
        place = parts[-1].place if parts else ()
        rest = enumerate(dims[len(outer) : len(dims) - len(inner)])
        axes = [*outer, *([_Part(dim, (*place, n))] for n, dim in rest), *inner]
        before: tuple[int, ...] = ()
        for axis in axes:  # One of size 1 follows its neighbour, so no layout changes for it alone.
            axis += [] if axis else [_Part(1, before)]
            before = axis[-1].place
        return Order(axes)


def _take(parts: list[_Part], dims: Dims, end: int) -> list[list[_Part]]:
    """Remove from one `end` the parts that make each of `dims`, until some dim does not fit."""
    axes: list[list[_Part]] = []
    for needed in dims:
        left, taken = list(parts), []
        while needed != 1:
            size, place = left.pop(end) if left else (0, ())
            if fewer := exact_quotient(needed, size):
                taken.append(_Part(size, place))
                needed = fewer
            elif spare := exact_quotient(size, needed):
                taken.append(_Part(needed, (*place, -end)))
                left.insert(len(left) * -end, _Part(spare, (*place, 1 + end)))
                needed = 1
            else:
                return axes
        parts[:] = left
        axes.append(taken[::-1] if end else taken)
    return axes
