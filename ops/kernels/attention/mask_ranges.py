"""Finds the keys that a mask leaves each query, such as a window's or those before the padding.

A mask is any operand of the scores, which need only be monotone in the product. A key is hidden if
its weight is 0 for all products up to `MOST_PRODUCT`, which attention then checks.
"""

from __future__ import annotations

import math

import numpy as np
import triton
import triton.language as tl

from ...maps.mapped import Lookup, Source, varying_axes
from ...planning.plan import Plan
from ...planning.sizes import ceil_div, is_unit
from ...tile.addressing import Mode, await_inputs, launch, program_index, release_successor, widen
from ...tile.primitives import length_of
from .batch import Batch
from .matrices import Matrices, addresses, load_elements, matrices_of
from .running_softmax import WEIGHTLESS, Formula, Problem, Queries, formula_at

MOST_PRODUCT = tl.constexpr(2.0**14)
"""Far above any of a trained model, and low enough for a mask of -10,000 and a scale of 1/4."""
_TILE, _ROWS = 4096, 8


@triton.jit
def _extremes(
    scores: Formula,
    matrix: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    row_mask: tl.tensor,
    exists: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The lowest and the highest that these scores can be."""
    most = tl.full((rows.shape[0], keys.shape[1]), MOST_PRODUCT, tl.float32)
    one = formula_at(scores, most, matrix, rows, keys, row_mask, exists)
    other = formula_at(scores, -most, matrix, rows, keys, row_mask, exists)
    NAN: tl.constexpr = tl.PropagateNan.ALL
    return tl.minimum(one, other, propagate_nan=NAN), tl.maximum(one, other, propagate_nan=NAN)


@triton.jit
def _find_ranges(
    scores: Formula,
    visible: Formula,
    ranges: Matrices,
    sizes: "tuple[int, int]",
    mode: Mode,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A range is stored as its first key's distance from the end, and then as its own end."""
    queries, count = sizes[0], sizes[1]
    row_tiles = (queries + ROWS - 1) // ROWS
    matrix = program_index(mode) // row_tiles
    rows = program_index(mode) % row_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    await_inputs(mode)
    release_successor(mode)
    peak = tl.full((ROWS, 1), float("-inf"), tl.float32)
    for start in range(0, count, KEYS):
        keys = widen(start + tl.arange(0, KEYS), mode)[None, :]
        lowest, _ = _extremes(scores, matrix, rows, keys, rows < queries, keys < count)
        lowest = tl.where((keys < count) & (lowest == lowest), lowest, float("-inf"))
        peak = tl.maximum(peak, tl.max(lowest, 1, keep_dims=True))
    from_end, end = tl.zeros((ROWS, 1), tl.int32), tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, count, KEYS):
        keys = widen(start + tl.arange(0, KEYS), mode)[None, :]
        _, highest = _extremes(scores, matrix, rows, keys, rows < queries, keys < count)
        is_hidden = highest - peak < -WEIGHTLESS
        if length_of(visible.code) > 0:
            is_hidden &= (
                formula_at(visible, highest, matrix, rows, keys, rows < queries, keys < count) == 0
            )
        counts = (keys < count) & ~is_hidden
        first = tl.max(tl.where(counts, count - keys, 0), 1, keep_dims=True)
        last = tl.max(tl.where(counts, keys + 1, 0), 1, keep_dims=True)
        from_end, end = tl.maximum(from_end, first.to(tl.int32)), tl.maximum(end, last.to(tl.int32))
    sides = tl.arange(0, 2)[None, :]
    bounds = tl.where(sides == 0, from_end, end)
    tl.store(addresses(ranges, matrix, rows, sides), bounds, rows < queries)


@triton.jit
def range_of(ranges: "Matrices | Lookup", p: Problem, q: Queries) -> tuple[tl.tensor, tl.tensor]:
    """The first key that counts for any of these queries, and the one after the last."""
    sides = tl.arange(0, 2)[None, :]
    bounds = load_elements(ranges, q.matrix, q.rows, sides, q.rows < p.queries, sides < 2)
    from_end, end = tl.split(tl.max(bounds, 0))
    return q.span.end - from_end, end


def mask_ranges(plan: Plan, batch: Batch) -> Matrices | Lookup | None:
    """For each query, unless there is no mask that all heads or all queries share."""
    formulas, whole = (batch.scores, batch.visible), (*batch.shape, batch.queries, batch.keys)
    operands = [x.broadcast_to(whole) for each in formulas for x in each.operands]
    varying = {axis for x in operands for axis in varying_axes(x)}
    *shape, queries = (n if axis in varying else 1 for axis, n in enumerate(whole[:-1]))
    last_two = list(enumerate(whole[:-1]))[-2:]
    is_shared = any(axis not in varying and not is_unit(n) for axis, n in last_two)
    if not (is_shared and len(whole) - 1 in varying):
        return None

    def distinct(x: Source) -> Matrices | Lookup:
        x = x.broadcast_to(whole)
        for axis in sorted(set(range(len(whole) - 1)) - varying):
            x = x.narrow(axis, 0, 1)
        return matrices_of(x)

    ranges, rows = plan.scratch((*shape, queries, 2), np.int32), 1 if is_unit(queries) else _ROWS
    launch(
        plan,
        _find_ranges,
        math.prod(shape) * ceil_div(queries, rows),
        *(Formula(each.code, tuple(map(distinct, each.operands))) for each in formulas),
        Matrices.of(ranges),
        (queries, batch.keys),
        ROWS=rows,
        KEYS=_TILE // max(rows, 4),
        num_warps=4,
    )
    return batch.by_query(ranges, 2)
