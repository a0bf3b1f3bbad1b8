"""Arithmetic on views, and on the shapes that they rearrange.

A *layout* is a view with no new axes: how the model's own axes see a tensor as we store it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, cast

import onnx_ir as ir

from ...ops.spec.node_format import View
from .dims import Dims, rank_of, static
from .values import is_op

Layout: TypeAlias = tuple[int, ...]

HEADS_FIRST: Layout = (0, 2, 1, 3)
"""Takes [batch, sequence, heads, size] to [batch, heads, sequence, size], and back."""


def identity(rank: int) -> Layout:
    return tuple(range(rank))


def is_identity(view: View) -> bool:
    return view == identity(len(view))


def axis_last(axis: int, rank: int) -> Layout:
    return (*range(axis), rank - 1, *range(axis, rank - 1))


def channels_last(rank: int) -> Layout:
    return axis_last(1, rank)


def inverse(layout: Sequence[int]) -> Layout:
    return tuple(sorted(range(len(layout)), key=layout.__getitem__))


def compose(view: View, inner: View) -> View:
    """The one view that shows what `view` shows of a tensor seen through `inner`."""
    return tuple(None if axis is None else inner[axis] for axis in view)


def chain(layout: Sequence[int], inner: Layout) -> Layout:
    """`compose`, for layouts."""
    return cast(Layout, compose(tuple(layout), inner))


def follow(view: View, frame: View) -> Layout:
    """The layout that orders a tensor's axes in memory as `frame` orders the axes that see them.

    The two views are aligned on the right, as in broadcasting.
    """
    pairs = zip(view, frame[len(frame) - len(view) :], strict=True)
    place = {axis: len(frame) if at is None else at for axis, at in pairs if axis is not None}
    return inverse(sorted(place, key=lambda axis: (place[axis], axis)))


def broadcast_into(view: View, rank: int) -> View:
    """How to see a tensor of `rank` that broadcasts against one that is seen through `view`."""
    missing = sum(axis is not None for axis in view) - rank
    aligned = [None if axis is None or axis < missing else axis - missing for axis in view]
    while aligned and aligned[0] is None:
        del aligned[0]
    return tuple(aligned)


def permutation_of(node: ir.Node) -> Layout | None:
    """A Transpose's `perm`. None for another op, or if it is unknown or invalid."""
    source = node.inputs[0] if is_op(node, "Transpose") else None
    if source is None or (rank := rank_of(source)) is None:
        return None
    perm = tuple(node.attributes.get_ints("perm", identity(rank)[::-1]))
    return perm if sorted(perm) == list(range(rank)) else None


def moves_data(layout: Layout, shape: Sequence[object]) -> bool:
    places = [place for place, dim in zip(layout, shape, strict=True) if dim != 1]
    return places != sorted(places)


def across_unit_reshape(view: View, before: Dims, after: Dims) -> View | None:
    """`view` of a tensor after it is reshaped, if that provably only adds or drops unit axes."""
    old = [axis for axis, dim in enumerate(before) if dim != 1]
    new = [axis for axis, dim in enumerate(after) if dim != 1]
    if len(old) != len(new) or len(after) > len(view):
        return None
    moved = dict(zip(old, new, strict=True))
    # A reshape keeps the number of elements, which settles one size unless another can be 0.
    settled = [before[a] for a, b in moved.items() if before[a] == after[b]]
    unsettled = len(moved) - len(settled)
    if unsettled > 1 or 0 in before or (unsettled and static(settled) is None):
        return None
    units = iter(axis for axis, dim in enumerate(after) if dim == 1)
    return tuple(moved[axis] if axis in moved else next(units, None) for axis in view)
