"""Arithmetic on layouts: for each of the model's own axes, its place in the tensor as we store it.

A node saves a layout as a view, which may also add axes of size 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import onnx_ir as ir

from ...ops.spec.node_format import View
from .dims import rank_of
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


def follow(view: View, frame: View) -> Layout:
    """The layout that orders a tensor's axes in memory as `frame` orders the axes that see them.

    The two views are aligned on the right, as in broadcasting.
    """
    pairs = zip(view, frame[len(frame) - len(view) :], strict=True)
    place = {axis: len(frame) if at is None else at for axis, at in pairs if axis is not None}
    return inverse(sorted(place, key=lambda axis: (place[axis], axis)))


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
