"""The part of FusedAttention's body that appends to a cache, and finds the keys that a query sees.

Everything here has four axes, [batch, heads, rows, columns], or broadcasts to them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder

LENGTHS_SINCE = 12
"""The first opset that has all the nodes for `lengths`."""

_ROWS = 2


@dataclass(frozen=True)
class Keys:
    """The keys and values that the queries attend to. None stands for 0, all, and never."""

    k: ir.Value
    v: ir.Value
    offset: ir.Value | None = None
    """The position of the first query among them."""
    length: ir.Value | None = None
    stops: ir.Value | None = None


def attended(
    op: Builder,
    factors: Sequence[ir.Value],
    pasts: Sequence[ir.Value],
    lengths: ir.Value | None,
    capacity: ir.Value | None,
) -> Keys:
    """The floats are in fp32."""
    q, k, v = factors
    if lengths is None and not pasts:
        return Keys(k, v)
    if lengths is None:
        k, v = (op.Concat(*parts, axis=_ROWS) for parts in zip(pasts, (k, v), strict=True))
        return Keys(k, v, _rows(op, pasts[0]))
    length = op.Reshape(op.Cast(lengths, to=ir.DataType.INT64), [-1, 1, 1, 1])
    if capacity is None:
        stops = op.Or(op.Less(length, 0), op.Greater(length, _rows(op, k)))
        return Keys(k, v, op.Sub(length, _rows(op, q)), length, stops)

    old, new = _rows(op, pasts[0]), _rows(op, k)
    room = op.Max(old, op.Gather(op.Shape(capacity), 0))
    kept = op.Max(op.Sub(length, new), 0)
    end = op.Add(kept, new)
    stops = reduce(op.Or, (op.Less(length, 0), op.Greater(kept, old), op.Greater(end, room)))
    # Each row of the present is a row of the past, a new one, or the row of zeros after those.
    row = op.Reshape(op.Range(0, room, 1), [1, 1, -1, 1])
    source = op.Where(op.Less(row, kept), row, op.Add(op.Sub(row, kept), old))
    source = op.Where(op.And(op.Less(row, end), op.Not(stops)), source, op.Add(old, new))
    k, v = (_chosen_rows(op, *parts, source) for parts in zip(pasts, (k, v), strict=True))
    return Keys(k, v, kept, length, stops)


def hidden_keys(
    op: Builder, scores: ir.Value, last_axis: int, keys: Keys, causal: bool, window: int
) -> ir.Value | None:
    """True for each key that is past the length, in a query's future or before its window."""
    if not causal and keys.length is None:
        return None
    key = _positions(op, scores, last_axis)
    reasons = [op.Not(op.Less(key, keys.length))] if keys.length else []
    if causal:
        query = op.Transpose(_positions(op, scores, last_axis - 1))
        query = op.Add(query, keys.offset) if keys.offset else query
        if keys.length:  # A query of padding sees what the last real one sees.
            query = op.Min(query, op.Sub(keys.length, 1))
        reasons.append(op.Greater(key, query))
        reasons += [op.Greater(op.Sub(query, key), window - 1)] if window else []
    return reduce(op.Or, reasons)


def valid_values(op: Builder, keys: Keys) -> ir.Value:
    """A row past the length may hold anything, and a weight of 0 would not hide a NaN."""
    if keys.length is None:
        return keys.v
    row = op.Transpose(_positions(op, keys.v, _ROWS))
    return op.Where(op.Less(row, keys.length), keys.v, 0.0)


def _chosen_rows(op: Builder, past: ir.Value, new: ir.Value, source: ir.Value) -> ir.Value:
    rows = op.Pad(op.Concat(past, new, axis=_ROWS), [0, 0, 0, 0, 0, 0, 1, 0])
    shape = op.Where(np.arange(4) == _ROWS, 1, op.Shape(rows))
    return op.GatherElements(rows, op.Expand(source, shape), axis=_ROWS)


def _rows(op: Builder, x: ir.Value) -> ir.Value:
    return op.Gather(op.Shape(x), _ROWS)


def _positions(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    """As one row. NonZero counts in every opset, which Range and Trilu do not."""
    one = ir.tensor(np.ones(1, np.float32))
    return op.NonZero(op.ConstantOfShape(op.Gather(op.Shape(x), [axis]), value=one))
