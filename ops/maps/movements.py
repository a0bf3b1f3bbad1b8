"""The ONNX ops that move data, as index maps.

A function takes the op's tensors by position. Its attributes, and the inputs that ONNX Runtime
reads on the host, come by keyword. It raises ValueError where ONNX Runtime would refuse them.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ..planning.sizes import (
    INT32_LIMIT,
    ceil_div,
    exact_quotient,
    is_open,
    is_unit,
    least,
    most,
    surely_divides,
    surely_less,
)
from ..planning.tensor import Shape, broadcast_shapes
from ..spec.code import Expr, constant
from .indices import Condition, Index, both, number
from .mapped import Mapped, Position, Source, is_computed, moved, read, reshaped, select, with_item

MOVEMENTS: dict[str, Callable[..., Source]] = {}

UNDO: dict[str, Callable[..., Source | None]] = {}
"""For those that use no element twice: given the result and the source's shape, the source."""

_ENDLESS = 2**24
"""A bound from here on stands for an axis's end, and no plan need expect a size to pass it."""


def movement(name: str, undo: Callable[..., Source | None] | None = None) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        MOVEMENTS[name] = function
        if undo:
            UNDO[name] = undo
        return function

    return register


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"the axis {axis} does not fit rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    checked = [checked_axis(axis, rank) for axis in axes]
    if len(set(checked)) < len(checked):
        raise ValueError(f"the axes {list(axes)} repeat")
    return checked


def _reshape_back(y: Source, before: Shape, **_: Any) -> Source:
    return reshaped(y, before)


@movement("Reshape", _reshape_back)
def _reshape(x: Source, *, shape: Sequence[int], allowzero: bool = False) -> Source:
    copies = (x.shape[i] if n == 0 and i < x.ndim else n for i, n in enumerate(shape))
    sizes = list(shape if allowzero else copies)
    if -1 in sizes and (rest := -math.prod(sizes)) > 0 and x.size % rest == 0:
        sizes[sizes.index(-1)] = exact_quotient(x.size, rest)
    if math.prod(sizes) != x.size or any(n < 0 for n in sizes):
        raise ValueError(f"shape {list(x.shape)} cannot be reshaped to {list(shape)}")
    return reshaped(x, tuple(sizes))


@movement("Flatten", _reshape_back)
def _flatten(x: Source, *, axis: int = 1) -> Source:
    axis = axis if axis == x.ndim else checked_axis(axis, x.ndim)
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@movement("Squeeze", _reshape_back)
def _squeeze(x: Source, *, axes: Sequence[int]) -> Source:
    dropped = checked_axes(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"the axes {list(axes)} of shape {list(x.shape)} are not all of size 1")
    return reshaped(x, tuple(n for axis, n in enumerate(x.shape) if axis not in dropped))


@movement("Unsqueeze", _reshape_back)
def _unsqueeze(x: Source, *, axes: Sequence[int]) -> Source:
    rank, old = x.ndim + len(axes), itertools.count()
    new = checked_axes(axes, rank)
    return x.view(*(None if axis in new else next(old) for axis in range(rank)))


def _transpose_back(y: Source, before: Shape, *, perm: Sequence[int]) -> Source:
    return y.view(*map(list(perm).index, range(y.ndim)))


@movement("Transpose", _transpose_back)
def _transpose(x: Source, *, perm: Sequence[int]) -> Source:
    if sorted(perm) != list(range(x.ndim)):
        raise ValueError(f"{list(perm)} is not a permutation of {x.ndim} axes")
    return x.view(*perm)


BlockMode = Literal["DCR", "CRD"]


def _depth_to_space_back(y: Source, before: Shape, **attributes: Any) -> Source:
    return _space_to_depth(y, **attributes)


def _space_to_depth_back(y: Source, before: Shape, **attributes: Any) -> Source:
    return _depth_to_space(y, **attributes)


@movement("DepthToSpace", _depth_to_space_back)
def _depth_to_space(x: Source, *, blocksize: int, mode: BlockMode = "DCR") -> Source:
    if x.ndim != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise ValueError(f"shape {list(x.shape)} does not hold blocks of side {blocksize}")
    n, depth, h, w = x.shape
    c, block = exact_quotient(depth, blocksize**2), (blocksize, blocksize)
    if mode == "DCR":
        blocks = reshaped(x, (n, *block, c, h, w)).view(0, 3, 4, 1, 5, 2)
    else:
        blocks = reshaped(x, (n, c, *block, h, w)).view(0, 1, 4, 2, 5, 3)
    return reshaped(blocks, (n, c, h * blocksize, w * blocksize))


@movement("SpaceToDepth", _space_to_depth_back)
def _space_to_depth(x: Source, *, blocksize: int, mode: BlockMode = "DCR") -> Source:
    if x.ndim != 4 or blocksize < 1 or x.shape[2] % blocksize or x.shape[3] % blocksize:
        raise ValueError(f"shape {list(x.shape)} does not hold blocks of side {blocksize}")
    n, c, h, w = *x.shape[:2], *(exact_quotient(side, blocksize) for side in x.shape[2:])
    blocks = reshaped(x, (n, c, h, blocksize, w, blocksize))
    blocks = blocks.view(0, 3, 5, 1, 2, 4) if mode == "DCR" else blocks.view(0, 1, 3, 5, 2, 4)
    return reshaped(blocks, (n, c * blocksize**2, h, w))


def _roll_back(y: Source, before: Shape, *, axis: int, start: int) -> Source:
    size = before[axis]
    return _roll(y, axis=axis, start=size - _clamped(start, size, 0, size))


@movement("Roll", _roll_back)
def _roll(x: Source, *, axis: int, start: int) -> Source:
    """`x[start:]` and then `x[:start]`. ONNX spells it with two Slices and a Concat."""
    axis = checked_axis(axis, x.ndim)
    size = x.shape[axis]
    first = _clamped(start, size, 0, size)
    return moved(x, x.shape, lambda at: with_item(at, axis, (at[axis] + first) % size))


def _clamped(bound: int, size: int, low: int, high: int) -> int:
    """Of two equal ends, the static one is taken."""
    is_less = surely_less if is_open(bound) or abs(bound) < _ENDLESS else operator.lt
    bound = bound + size if bound < 0 else bound
    if is_less(bound, low + 1):
        return low
    if is_less(high, bound):
        return high
    is_inside = is_less(low - 1, bound) and is_less(bound, high + 1)
    return bound if is_inside else least(most(bound, low), high)


def _ranges(
    shape: Shape,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int],
    steps: Sequence[int] | None = None,
) -> list[tuple[int, int, int]]:
    """For each axis of a Slice: its first element, its size and its step."""
    steps = steps or [1] * len(axes)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ValueError("a Slice needs a start, an end and a step other than 0 for each axis")
    ranges = [(0, size, 1) for size in shape]
    for axis, start, end, step in zip(
        checked_axes(axes, len(shape)), starts, ends, steps, strict=True
    ):
        size = shape[axis]
        if step > 0:
            first, last = _clamped(start, size, 0, size), _clamped(end, size, 0, size)
        else:  # ONNX Runtime takes the largest integers to mean the end in either direction.
            end = -size - 1 if end in (2**31 - 1, 2**63 - 1) else end
            first, last = _clamped(start, size, 0, size - 1), _clamped(end, size, -1, size - 1)
        length = (last - first) * (1 if step > 0 else -1)
        count = length if abs(step) == 1 else ceil_div(length, abs(step))
        ranges[axis] = first, most(count, 0) if size else 0, step
    return ranges


def _slice_back(y: Source, before: Shape, **bounds: Any) -> Source | None:
    ranges = _ranges(before, **bounds)
    if any(step != 1 for _, _, step in ranges):
        return None
    return _placed(y, [first for first, _, _ in ranges], before, 0)


@movement("Slice", _slice_back)
def _slice(
    x: Source,
    *,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int],
    steps: Sequence[int] | None = None,
) -> Source:
    ranges = _ranges(x.shape, starts, ends, axes, steps)

    def origin(at: Position) -> list[Index]:
        return [i * step + first for i, (first, _, step) in zip(at, ranges, strict=True)]

    return moved(x, tuple(size for _, size, _ in ranges), origin)


def _part(shape: Shape, axis: int, part: int, split: Sequence[int], parts: int) -> dict[str, Any]:
    """One output of a Split, as the bounds of a Slice."""
    size = shape[checked_axis(axis, len(shape))]
    if not split and 0 < parts <= 2**16:
        each = exact_quotient(size, parts) if surely_divides(parts, size) else ceil_div(size, parts)
        split = [*[each] * (parts - 1), size - each * (parts - 1)]
    if sum(split) != size or any(n < 0 for n in split) or part not in range(len(split)):
        raise ValueError(f"an axis of size {size} has no part {part} of sizes {list(split)}")
    start = sum(split[:part])
    return {"starts": [start], "ends": [start + split[part]], "axes": [axis]}


def _split_back(
    y: Source, before: Shape, *, axis: int, part: int, split: Sequence[int] = (), parts: int = 0
) -> Source | None:
    return _slice_back(y, before, **_part(before, axis, part, split, parts))


@movement("Split", _split_back)
def _split(x: Source, *, axis: int, part: int, split: Sequence[int] = (), parts: int = 0) -> Source:
    """The output numbered `part`, of those with the sizes `split`, or of so many equal `parts`."""
    return _slice(x, **_part(x.shape, axis, part, split, parts))


@movement("Select")
def _select(x: Source, *, axis: int, index: int) -> Source:
    """A Gather of one constant index."""
    axis = checked_axis(axis, x.ndim)
    if not -x.shape[axis] <= index < x.shape[axis]:
        raise ValueError(f"the index {index} is outside an axis of size {x.shape[axis]}")
    first = index + x.shape[axis] if index < 0 else index
    return _squeeze(x.narrow(axis, first, first + 1), axes=[axis])


@movement("Expand")
def _expand(x: Source, *, shape: Sequence[int]) -> Source:
    if any(n < 0 for n in shape):
        raise ValueError(f"the shape {list(shape)} has a negative size")
    return x.broadcast_to(broadcast_shapes(x.shape, tuple(shape)))


@movement("Tile")
def _tile(x: Source, *, repeats: Sequence[int]) -> Source:
    if len(repeats) != x.ndim or any(n < 0 for n in repeats):
        raise ValueError(f"shape {list(x.shape)} cannot be repeated {list(repeats)} times")
    shape = tuple(size * count for size, count in zip(x.shape, repeats, strict=True))
    return moved(x, shape, lambda at: [i % size for i, size in zip(at, x.shape, strict=True)])


@movement("Concat")
def _concat(*parts: Source, axis: int) -> Source:
    """As in ONNX Runtime, a part with no extent along the axis need not fit the others."""
    if not parts or any(x.ndim != parts[0].ndim for x in parts):
        raise ValueError("a Concat needs parts of one rank")
    axis = checked_axis(axis, parts[0].ndim)
    joined = [x for x in parts if x.shape[axis]] or [parts[0]]
    if any(with_item(x.shape, axis, 0) != with_item(joined[0].shape, axis, 0) for x in joined):
        shapes = [list(x.shape) for x in parts]
        raise ValueError(f"shapes {shapes} cannot be joined along axis {axis}")
    edges = [0, *itertools.accumulate(x.shape[axis] for x in joined)]
    dtypes = {x.dtype for x in joined}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def element(at: Position, mask: Condition) -> Expr:
        value = constant(0, dtype)
        for index in _reached(at[axis], edges):
            x, start, stop = joined[index], edges[index], edges[index + 1]
            inside = both(at[axis].at_least(start), at[axis].below(stop))
            shifted = with_item(at, axis, at[axis] - start)
            value = select(inside, mask, functools.partial(read, x, shifted), value, dtype)
        return value

    shape = with_item(joined[0].shape, axis, edges[-1])
    return Mapped(shape, dtype, element, is_computed(*joined)).simplified()


def _reached(index: Index, edges: Sequence[int]) -> range:
    """The parts between these edges, but for those that surely lie before or after the index."""
    parts = range(len(edges) - 1)
    first = bisect.bisect(parts, False, key=lambda i: not surely_less(edges[i + 1] - 1, index.low))
    last = bisect.bisect(parts, False, key=lambda i: surely_less(index.high, edges[i]))
    return parts[first:last]


@movement("Pad")
def _pad(
    x: Source,
    *,
    pads: Sequence[int],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    constant_value: int | float = 0,
) -> Source:
    """Negative pads crop, and do so first."""
    if len(pads) != 2 * x.ndim:
        raise ValueError(f"the pads {list(pads)} do not fit shape {list(x.shape)}")
    firsts, lasts = [most(n, 0) for n in pads[: x.ndim]], [most(n, 0) for n in pads[x.ndim :]]
    shape = tuple(size + sum(pads[axis :: x.ndim]) for axis, size in enumerate(x.shape))
    if any(n < 0 for n in shape):
        raise ValueError(f"the pads {list(pads)} leave less than nothing of {list(x.shape)}")
    if mode == "constant":
        return _placed(x, pads[: x.ndim], shape, constant_value)
    kept = [size - first - last for size, first, last in zip(shape, firsts, lasts, strict=True)]
    if any(size > 0 >= rest for size, rest in zip(shape, kept, strict=True)):
        raise ValueError(f"the pads {list(pads)} leave nothing of {list(x.shape)} to repeat")

    def origin(at: Position) -> list[Index]:
        sides = zip(at, firsts, kept, pads, strict=False)
        return [folded(i - first, size, mode) + first - pad for i, first, size, pad in sides]

    return moved(x, shape, origin)


def folded(index: Index, size: int, mode: str) -> Index:
    """An index brought within `size`, as a Pad of this mode does. "symmetric" repeats the edge."""
    if index.at_least(0) is True and index.below(size) is True:
        return index
    if mode == "wrap" or is_unit(size):
        return index % size
    last, kind = size - 1, index.type if 2 * size <= INT32_LIMIT else "int64"
    if mode == "edge":
        raised = Expr(f"max.{kind}", index.expr, 0)
        return Index.within(size, Expr(f"min.{kind}", raised, number(last)))
    period = most(2 * last, 1) if mode == "reflect" else 2 * size
    if mode == "symmetric" or index.low < -last or index.high > period:
        index %= period
    distance = Expr(f"abs.{kind}", index.expr)
    back = Expr(f"sub.{kind}", number(period - (mode == "symmetric")), distance)
    return Index.within(size, Expr(f"min.{kind}", distance, back))


def _placed(x: Source, corner: Sequence[int], shape: Shape, fill: float) -> Source:
    """A tensor of `shape` that holds `x` from `corner` on, and `fill` around it."""

    def element(at: Position, mask: Condition) -> Expr:
        inner = tuple(i - first for i, first in zip(at, corner, strict=True))
        sides = (both(i.at_least(0), i.below(n)) for i, n in zip(inner, x.shape, strict=True))
        inside = both(bool(x.size), *sides)
        return select(
            inside, mask, functools.partial(read, x, inner), constant(fill, x.dtype), x.dtype
        )

    return Mapped(shape, x.dtype, element, is_computed(x)).simplified()
