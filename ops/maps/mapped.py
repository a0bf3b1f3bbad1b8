"""A tensor as a function from an index to its element, and the loads that such a function makes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ..planning.dynamic import known_multiple
from ..planning.sizes import (
    INT32_LIMIT,
    exact_quotient,
    identity,
    is_unit,
    magnitude,
    surely_less,
    surely_same,
)
from ..planning.tensor import Buffer, Role, Shape, Tensor, broadcast_shapes
from ..spec.code import Code, Expr, assemble, constant, in_order, typed
from ..spec.node_format import seen_through, stored_through
from .indices import (
    ZERO,
    Comparison,
    Condition,
    Index,
    Number,
    Variable,
    both,
    flatten,
    unflatten,
    weighted_sum,
)

MOST_POSITIONS = 1024

Position: TypeAlias = tuple[Index, ...]
"""An index for each axis."""

Source: TypeAlias = "Tensor | Mapped"


class Load(Expr):
    """An element of a tensor where `mask` holds, and `other` elsewhere."""

    def __init__(
        self, tensor: Tensor, offset: Index, mask: Condition, other: Expr | None = None
    ) -> None:
        self.tensor, self.offset, self.mask, self.other = tensor, offset, mask, other
        self.primitive = "load.any"

    @functools.cached_property
    def args(self) -> tuple[Expr, ...]:  # type: ignore[override]
        return (self.offset.expr, *(x for x in (self.mask, self.other) if isinstance(x, Expr)))


@dataclass(frozen=True, eq=False)
class Mapped:
    """It has a tensor's methods but no strides. Each gives a `Tensor` if strides will do."""

    shape: Shape
    dtype: np.dtype
    element: Callable[[Position, Condition], Expr]
    """Where the condition is false, the position may be outside the shape and nothing is loaded."""
    is_computed: bool = False
    """Its elements are not just copies."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        return max((tensor.span for tensor in self.footprints), key=magnitude, default=0)

    @property
    def memory_order(self) -> tuple[int, ...]:
        largest = max(self.footprints, key=lambda tensor: magnitude(tensor.span), default=None)
        return largest.memory_order if largest else tuple(range(self.ndim))

    def view(self, *axes: int | None) -> Source:
        if axes == tuple(range(self.ndim)):
            return self
        shape = seen_through(axes, self.shape, 1)
        return moved(self, shape, lambda at: stored_through(axes, at))

    def broadcast_to(self, shape: Shape) -> Source:
        if surely_same(shape, self.shape):
            return self
        if broadcast_shapes(shape, self.shape) != shape:
            raise ValueError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        return moved(self, shape, lambda at: broadcast_position(at, self.shape))

    def narrow(self, axis: int, start: int, stop: int) -> Source:
        if surely_same((start, stop), (0, self.shape[axis])):
            return self
        shape = with_item(self.shape, axis, stop - start)
        return moved(self, shape, lambda at: with_item(at, axis, at[axis] + start))

    def split(self, axis: int, outer: int) -> Source:
        inner = exact_quotient(self.shape[axis], outer)
        return reshaped(self, (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]))

    @functools.cached_property
    def _probe(self) -> tuple[list[Expr], Expr]:
        """A variable for each axis, and the element that they name."""
        variables = [Expr("given") for _ in self.shape]
        return variables, self.element(tuple(map(Index.within, self.shape, variables)), True)

    @functools.cached_property
    def _reads(self) -> dict[Expr, set[Expr]]:
        variables, element = self._probe
        return _dependencies([element], variables)

    def simplified(self) -> Source:
        if not self.size:
            return Tensor.contiguous(Buffer(Role.SCRATCH), self.dtype, self.shape)
        if self.is_computed:
            return self
        variables, load = self._probe
        if not isinstance(load, Load) or load.mask is not True or load.tensor.dtype != self.dtype:
            return self
        steps = {
            a.expr: n for a, n in load.offset.terms.items() if isinstance(a, Variable) and n > 0
        }
        if len(steps) < len(load.offset.terms) or not steps.keys() <= set(variables):
            return self
        strides = [steps.get(variable, 0) for variable in variables]
        # TMA wants a pitch even for an axis of one element.
        pitch = max(map(operator.mul, self.shape, strides), key=magnitude, default=0)
        strides = [pitch if is_unit(n) else s for n, s in zip(self.shape, strides, strict=True)]
        skipped = load.tensor.byte_offset + load.offset.constant * self.dtype.itemsize
        return replace(load.tensor, shape=self.shape, strides=tuple(strides), byte_offset=skipped)

    def matrices(self, multiple: int) -> Tensor | None:
        """Strides for its last two axes, and an axis before them on which each matrix has a place.

        That one steps by `multiple` elements. None if a matrix may start elsewhere, or is uneven.
        """
        if not self.is_rearranged or self.irregular_axes & {self.ndim - 2, self.ndim - 1}:
            return None
        variables, load = self._probe
        assert isinstance(load, Load)
        steps = {atom.expr: n for atom, n in load.offset.terms.items()}
        strides = [steps.pop(variable, 0) for variable in variables[-2:]]
        starts = (*steps.values(), load.offset.constant)
        if not all(n > 0 for n in strides) or any(known_multiple(n) % multiple for n in starts):
            return None
        return places_in(load.tensor, self.shape[-2:], strides, multiple)

    @functools.cached_property
    def loads(self) -> int:
        """How many it makes for one element."""
        return sum(isinstance(expr, Load) for expr in self._reads)

    @property
    def primitives(self) -> set[str]:
        """Those that make an element."""
        return {expr.primitive for expr in self._reads}

    @functools.cached_property
    def footprints(self) -> list[Tensor]:
        """For each load, a tensor of this shape that steps through memory much as the load does.

        They guide a planner's choices, and must never be addressed.
        """
        variables, reads = self._probe[0], self._reads
        footprints = []
        for load in (expr for expr in reads if isinstance(expr, Load)):
            terms = [(reads[atom.expr], abs(n)) for atom, n in load.offset.terms.items()]
            steps = (
                min((n for read, n in terms if v in read), key=magnitude, default=0)
                for v in variables
            )
            footprints.append(replace(load.tensor, shape=self.shape, strides=tuple(steps)))
        return footprints

    @functools.cached_property
    def irregular_axes(self) -> set[int]:
        """Those along which its loads do more than take even steps."""
        variables, reads = self._probe[0], self._reads
        uneven = [expr for expr in reads if isinstance(expr, Comparison)] + [
            atom.expr
            for load in reads
            if isinstance(load, Load)
            for atom in load.offset.terms
            if atom.expr not in variables
        ]
        return {axis for axis, v in enumerate(variables) if any(v in reads[e] for e in uneven)}

    def pieces(self, axis: int) -> list[Source]:
        return [self.narrow(axis % self.ndim, *bounds) for bounds in self.ranges(axis)]

    def ranges(self, axis: int) -> list[tuple[int, int]]:
        """An axis, cut wherever one tensor ends and the next begins."""
        comparisons = (expr for expr in self._reads if isinstance(expr, Comparison))
        limits = (each.limit for each in comparisons if each.index.expr is self._probe[0][axis])
        size = self.shape[axis]
        seams = {identity(n): n for n in limits if surely_less(0, n) and surely_less(n, size)}
        return list(itertools.pairwise([0, *sorted(seams.values()), size]))

    @property
    def is_writable(self) -> bool:
        """Whether each of its elements is at most one element of one tensor."""
        return isinstance(self._probe[1], Load)

    @property
    def is_rearranged(self) -> bool:
        """Whether each is exactly one: nothing is computed, and nothing filled in."""
        load = self._probe[1]
        return isinstance(load, Load) and load.mask is True and load.tensor.dtype == self.dtype


def varying_axes(x: Source) -> set[int]:
    """Along any other, it repeats its elements."""
    if isinstance(x, Tensor):
        moves = [not (type(stride) is int and stride == 0) for stride in x.strides]
    else:
        variables, element = x._probe
        moves = [variable in x._reads[element] for variable in variables]
    return {axis for axis, size in enumerate(x.shape) if moves[axis] and not is_unit(size)}


def places_in(x: Tensor, shape: Shape, strides: Sequence[int], step: int) -> Tensor:
    """Every part of this shape that lies within `x` and starts at a multiple of `step`."""
    part = replace(x, shape=shape, strides=tuple(strides))
    return replace(x, shape=((x.span - part.span) // step + 1, *shape), strides=(step, *strides))


def read(source: Source, at: Position, mask: Condition) -> Expr:
    if isinstance(source, Mapped):
        return source.element(at, mask)
    return Load(source, weighted_sum(broadcast_position(at, source.shape), source.strides), mask)


def computed(
    shape: Shape, dtype: np.dtype, element: Callable[[Position, Condition], Expr]
) -> Mapped:
    """Readers at the same position share the work."""
    known: dict[tuple[Position, Condition], Expr] = {}

    def shared(at: Position, mask: Condition) -> Expr:
        if (at, mask) not in known:
            if len(known) == MOST_POSITIONS:
                raise ValueError(f"the program computes a value at over {MOST_POSITIONS} positions")
            known[at, mask] = element(at, mask)
        return known[at, mask]

    return Mapped(shape, dtype, shared, is_computed=True)


def is_computed(*sources: Source) -> bool:
    return any(isinstance(source, Mapped) and source.is_computed for source in sources)


def moved(source: Source, shape: Shape, origin: Callable[[Position], Sequence[Index]]) -> Source:
    """A tensor of `shape` whose element at each position is that of `source` at its `origin`."""

    def element(at: Position, mask: Condition) -> Expr:
        return read(source, tuple(origin(at)), mask)

    return Mapped(shape, source.dtype, element, is_computed(source)).simplified()


def reshaped(source: Source, shape: Shape) -> Source:
    return moved(source, shape, lambda at: unflatten(flatten(at, shape), source.shape))


def select(
    condition: Condition,
    mask: Condition,
    element: Callable[[Condition], Expr],
    otherwise: Expr,
    dtype: np.dtype,
) -> Expr:
    """`element`, read under its condition. A plain load falls back by itself, with no select."""
    if isinstance(condition, bool):
        return element(mask) if condition else otherwise
    narrower = both(mask, condition)
    value = element(narrower)
    if isinstance(value, Load) and value.mask is narrower and value.tensor.dtype == dtype:
        return Load(value.tensor, value.offset, narrower, otherwise)
    return Expr(typed("where", dtype), condition, value, otherwise)


def broadcast_position(at: Position, shape: Shape) -> Position:
    return tuple(
        ZERO if is_unit(n) else i for i, n in zip(at[len(at) - len(shape) :], shape, strict=True)
    )


def with_item(items: tuple, axis: int, item: object) -> tuple:
    return (*items[:axis], item, *items[axis + 1 :])


class Lookup(NamedTuple):
    """How a kernel reaches a mapped tensor.

    The code is given a tile's rows and columns, their masks, and then the arguments.
    """

    code: Code
    arguments: tuple[Tensor | int, ...]


def lookup(
    source: Mapped, row_axes: int, *, to_store: bool = False, batch_axes: int | None = None
) -> Lookup:
    """Its code gives the elements, or else the addresses and the mask with which to store them.

    The first `batch_axes` of the row axes have an index of their own, given before the arguments.
    """
    rows, cols, row_mask, col_mask = given = [Expr("given") for _ in range(4)]
    sides = [(source.shape[batch_axes:row_axes], rows), (source.shape[row_axes:], cols)]
    if batch_axes is not None:
        given.append(Expr("given"))
        sides.insert(0, (source.shape[:batch_axes], given[-1]))
    at = (i for shape, v in sides for i in unflatten(Index.within(math.prod(shape), v), shape))
    element = source.element(tuple(at), True)
    reads = _dependencies([element], [rows, cols])
    arguments: dict[object, tuple[Expr, Tensor | int]] = {}
    lowered: dict[object, Expr] = {}

    def argument(value: Tensor | int) -> Expr:
        # Sizes go by identity, or a chance equality would make another kernel.
        key = (
            (value.buffer, identity(value.byte_offset)) if isinstance(value, Tensor) else id(value)
        )
        return arguments.setdefault(key, (Expr("given"), value))[0]

    for expr in reads:
        if isinstance(expr, Number):
            lowered[expr] = argument(expr.value)
        elif isinstance(expr, Load):
            # A load that one side of the tile does not move keeps size 1 there, and is made once.
            used = reads[expr.offset.expr]
            guards = (mask for side, mask in ((rows, row_mask), (cols, col_mask)) if side in used)
            mask = both(*guards, lowered.get(expr.mask, expr.mask))
            lowered[expr] = Expr(
                "load.any",
                Expr("add.any", argument(expr.tensor), _as_offset(expr.offset, lowered)),
                mask if isinstance(mask, Expr) else constant(mask, np.dtype(bool)),
                lowered.get(expr.other) or constant(0, expr.tensor.dtype),
            )
        elif expr.operands:
            args = (lowered[arg] if isinstance(arg, Expr) else arg for arg in expr.args)
            lowered[expr] = Expr(expr.primitive, *args)
        else:
            lowered[expr] = expr
    results = lowered[element].operands[:2] if to_store else [lowered[element]]
    code = assemble([*given, *(expr for expr, _ in arguments.values())], results)
    is_wide = any(math.prod(shape) > INT32_LIMIT for shape, _ in sides)
    return Lookup(replace(code, wide=is_wide), tuple(value for _, value in arguments.values()))


def _as_offset(offset: Index, lowered: dict[object, Expr]) -> Expr:
    """A lone digit is unsigned, and a lone variable may be of any type."""
    return Expr(f"copy.{offset.type}", lowered[offset.expr])


def _dependencies(results: Iterable[Expr], variables: Sequence[Expr]) -> dict[Expr, set[Expr]]:
    """Every expression, after its operands, with the variables that it depends on."""
    reads: dict[Expr, set[Expr]] = {}
    for expr in in_order(results):
        own = {expr} if expr in variables else set()
        reads[expr] = own.union(*map(reads.__getitem__, expr.operands))
    return reads
