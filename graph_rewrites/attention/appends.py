"""Find a key/value cache that is spelled as `Concat(past, new)`, and the repeats of its heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from ..contents.caches import is_append
from ..graph.dims import Dim, Dims, alternatives, dims_of, product, static
from ..graph.layouts import permutation_of
from ..graph.values import RESHAPES, given_inputs, is_op, producer_of
from .caches import dependents
from .factors import Factor
from .spelling import Cache, Spelling

_VIEWS = (*RESHAPES, "Expand", "Tile", "Transpose")
_REPEAT = -1


class _Piece(NamedTuple):
    """An axis of the present, or a repeat, as a part of an axis of a view."""

    axis: int
    size: Dim


_Axes = list[list[_Piece]]
"""For each axis of a view, the pieces that were merged into it. None of them has the size 1."""


@dataclass(frozen=True)
class _Append:
    past: ir.Value
    new: ir.Value
    present: ir.Value
    group: int
    """How many times attention sees each head."""


def with_appends(
    spelling: Spelling, factors: Sequence[Factor], operands: Sequence[ir.Value]
) -> tuple[Spelling, tuple[Factor, Factor, Factor]] | None:
    """The same attention with a cache, if its keys and values are nothing but such presents.

    `operands` are what its scores read.
    """
    q, *others = factors
    result, queries = dims_of(spelling.result) or (), dims_of(spelling.q) or ()
    if any(is_op(node, *RESHAPES) for node in spelling.members):
        return None
    k, v = map(_append_behind, others, (spelling.k_is_transposed, False))
    if not (k and v and len(result) == len(queries) == 4) or k.present is v.present:
        return None
    new_keys, new_values = (dims_of(each.new) or () for each in (k, v))
    counts = static((result[1], queries[1], new_keys[1], new_values[1]))
    if not counts or counts[0] != counts[1] or counts[2] != counts[3] or k.group != v.group:
        return None
    if not _are_one_batch(queries[0], new_keys[0], new_values[0], result=result[0]):
        return None
    # The node cannot wait for anything that is computed from its own presents.
    later = dependents((k.present, v.present), stops=spelling.members[-1:])
    needed = (q.source, k.past, k.new, v.past, v.new, *operands, *_targets(q))
    if any(x in (k.present, v.present) or x.producer() in later for x in needed):
        return None

    group = counts[0] // counts[2]
    cached = replace(
        spelling,
        k=k.new,
        v=v.new,
        k_is_transposed=False,
        shared_heads=tuple(head // group for head in range(counts[0])) if group > 1 else (),
        cache=Cache((k.past, v.past), (k.present, v.present)),
    )
    return cached, (q, Factor(k.new), Factor(v.new))


def _append_behind(factor: Factor, is_transposed: bool) -> _Append | None:
    present, views = factor.source, list(factor.views)
    while node := producer_of(present, *_VIEWS):
        present, views = given_inputs(node)[0], [present, *views]
    if not (concat := present.producer()) or not is_append(concat):
        return None
    past, new = given_inputs(concat)
    if 0 in (dims_of(new) or ()):
        return None
    pieces = [[_Piece(*each)] * (each[1] != 1) for each in enumerate(dims_of(present) or ())]
    axes: _Axes | None = pieces
    for view in views:
        axes = axes and _through(view, axes)
    if not axes or len(axes) != 4:
        return None
    batch, heads, rows, columns = [*axes[:2], *axes[:1:-1]] if is_transposed else axes
    own, repeats = heads[: len(pieces[1])], heads[len(pieces[1]) :]
    if [batch, own, rows, columns] != pieces or any(each.axis != _REPEAT for each in repeats):
        return None
    return _Append(past, new, present, int(product(each.size for each in repeats)))


def _through(view: ir.Value, axes: _Axes) -> _Axes | None:
    node, after = view.producer(), dims_of(view)
    if node is None or after is None or not is_op(node, *_VIEWS):
        return None
    if node.op_type == "Transpose":
        return [axes[axis] for axis in permutation_of(node) or ()]
    if node.op_type in RESHAPES:
        return _regrouped([piece for axis in axes for piece in axis], after)
    before = dims_of(node.inputs[0]) or ()
    if len(before) != len(after):
        return None
    repeated = []
    for axis, old, size in zip(axes, before, after, strict=True):
        if old != size and not (old == 1 and isinstance(size, int)):
            return None
        repeated.append(axis if old == size else [_Piece(_REPEAT, size)])
    return repeated


def _regrouped(pieces: list[_Piece], dims: Dims) -> _Axes | None:
    """None if a piece is cut, or not known to stay whole."""
    axes: _Axes = []
    for dim in dims:
        axes.append(axis := list[_Piece]())
        while product(piece.size for piece in axis) != dim:
            if not pieces:
                return None
            axis.append(pieces.pop(0))
    return None if pieces else axes


def _are_one_batch(*factors: Dim, result: Dim) -> bool:
    """A node with a cache refuses to broadcast along the batch, so they must share a source."""
    shared = set.intersection(*(set(alternatives(dim)) for dim in factors))
    return bool(shared) and (1 not in shared or result == 1)


def _targets(factor: Factor) -> list[ir.Value]:
    """The sizes that its views read."""
    return [x for view in factor.views if (node := view.producer()) for x in given_inputs(node)[1:]]
