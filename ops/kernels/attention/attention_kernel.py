"""Attention for many queries. A program has a block of them, and walks over their keys."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...tile.addressing import Mode, await_inputs, program_index, release_successor, tile_at, widen
from ...tile.epilogue import EpilogueArgs, finish
from ...tile.primitives import length_of
from .mask_ranges import MOST_PRODUCT, range_of
from .matrices import load_factor, padded_size
from .running_softmax import (
    FEW_KEYS,
    WEIGHTLESS,
    Problem,
    Queries,
    Running,
    any_of,
    attend,
    before_any_key,
    load_queries,
    scores_by,
    weighted_means,
)
from .spans import span_of
from .streams import Stream, load_block, start_of
from .survey import bounds_of, nan_as_infinity, reach_of

_BAND = tl.constexpr(16)
"""Under a causal mask the last rows have the most work. Those of this many matrices start first,
which gives each multiprocessor its share of long and short programs."""


class Block(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    """TMA loads the keys and values of whole blocks."""
    registers: int | None = None
    """At most, for each thread, so that another program fits beside it."""


@triton.jit
def _unmasked(p: Problem, q: Queries, block: Block, mode: Mode) -> tuple[tl.tensor, tl.tensor]:
    """The range of blocks outside of which no key has a weight, and no value spoils that."""
    first, last = range_of(p.ranges[0], p, q)
    first = first // block.keys * block.keys
    last = tl.minimum((last + block.keys - 1) // block.keys * block.keys, q.span.end)
    if (first > 0) | (last < q.span.end):
        bounds = bounds_of(p, q.matrix, 0, q.span.end, block.warps, mode)
        reach = nan_as_infinity(reach_of(q.tile, bounds))
        counts_all = any_of(reach > MOST_PRODUCT) | (bounds[1] == float("inf"))
        first, last = tl.where(counts_all, 0, first), tl.where(counts_all, q.span.end, last)
    return first, last


@triton.jit
def _ceiling(
    p: Problem,
    q: Queries,
    first: tl.tensor,
    block: Block,
    mode: Mode,
) -> tl.tensor:
    """For each query, a bound on its scores for the keys from `first` on, which are all future.

    It is infinite if one of their values is not finite, since that spoils even a weight of 0.
    """
    bounds = bounds_of(p, q.matrix, first, q.span.end, block.warps, mode)
    ceiling = tl.full(q.rows.shape, float("-inf"), tl.float32)
    if length_of(p.future.code) > 0:
        reach = tl.zeros(q.rows.shape, tl.float32)
        if p.future_reads_keys:
            reach = reach_of(q.tile, bounds)
        # Without operands one key stands for all.
        WIDTH: tl.constexpr = p.edge if len(p.future.operands) > 0 else 1
        for start in tl.range(first, q.span.end if WIDTH > 1 else first + 1, WIDTH, num_stages=1):
            keys = widen(start + tl.arange(0, WIDTH), mode)[None, :]
            exists = keys < q.span.end
            for sign in tl.static_range(-1, 2, 2):
                end = scores_by(p.future, p, sign * reach, q, keys, exists)
                end = tl.where(exists, nan_as_infinity(end), float("-inf"))
                ceiling = tl.maximum(ceiling, tl.max(end, 1, keep_dims=True))
    return tl.where(bounds[1] < float("inf"), ceiling, float("inf"))


@triton.jit
def _attend_block(
    p: Problem, running: "Running", q: Queries, keys: tl.tensor, EDGE: tl.constexpr
) -> "Running":
    exists = keys < q.span.end if EDGE else tl.full(keys.shape, True, tl.int1)
    k = load_factor(p.k, p.zeros[1], q.matrix, keys[:, None], exists[:, None], p.head_size)
    v = load_factor(p.v, p.zeros[2], q.matrix, keys[:, None], exists[:, None], p.value_size)
    return attend(p, running, q, k, v, keys[None, :], exists[None, :], EDGE)


@triton.jit
def _attend_streams(
    p: Problem,
    running: "Running",
    q: Queries,
    streams: "tuple[Stream, ...]",
    first: tl.tensor,
    last: tl.tensor,
    STEP: tl.constexpr,
    mode: Mode,
) -> "Running":
    of_k, of_v = start_of(streams[0], p.k, q.matrix), start_of(streams[1], p.v, q.matrix)
    for start in range(first, last, STEP):
        k, v = load_block(streams[0], of_k, start), load_block(streams[1], of_v, start)
        keys = widen(start + tl.arange(0, STEP), mode)[None, :]
        running = attend(p, running, q, k, v, keys, tl.full(keys.shape, True, tl.int1), False)
    return running


@triton.jit
def _attend_edge(
    p: Problem,
    running: "Running",
    q: Queries,
    first: tl.tensor,
    last: tl.tensor,
    STEP: tl.constexpr,
    mode: Mode,
) -> "Running":
    for start in tl.range(first, last, STEP, num_stages=1):
        running = _attend_block(p, running, q, widen(start + tl.arange(0, STEP), mode), True)
    return running


@triton.jit
def attention_kernel(
    p: Problem, streams: "tuple[Stream, ...]", epilogue: EpilogueArgs, block: Block, mode: Mode
) -> None:
    program = program_index(mode)
    row_tiles = (p.queries + block.queries - 1) // block.queries
    if p.causal:
        matrix, turn = tile_at(program, tl.num_programs(0) // row_tiles, row_tiles, _BAND)
        # Or else the loops compute their addresses anew.
        tl.assume((matrix >= 0) & (turn >= 0) & (turn < row_tiles))
    else:
        matrix, turn = program // row_tiles, program % row_tiles
    first = (row_tiles - 1 - turn) * block.queries
    rows = first + tl.arange(0, block.queries)[:, None]
    row_mask = rows < p.queries

    await_inputs(mode)
    span = span_of(p.history, matrix)
    q = load_queries(p, matrix, span, rows, rows * p.pace)
    running = before_any_key(p, span, rows)
    # All its queries see the keys from `inner` up to `whole`, and none those from `near` on.
    inner, whole, near = 0, span.end, span.end
    if p.causal:
        whole = tl.minimum(span.end, first * p.pace + span.past)
        near = (
            (tl.minimum(span.end, first + block.queries + span.past) + p.edge - 1)
            // p.edge
            * p.edge
        )
    if len(p.ranges) > 0:
        inner, near = _unmasked(p, q, block, mode)
        whole = near
    if len(p.history.lengths) > 0:
        whole = tl.maximum(whole, 0)
    if p.window > 0:
        oldest = tl.maximum(whole - p.window, 0) // block.keys * block.keys
        inner = tl.maximum(near - p.window + block.keys - 1, 0) // block.keys * block.keys
    whole = whole // block.keys * block.keys
    if p.window > 0:
        inner = tl.minimum(inner, whole)
        running = _attend_edge(p, running, q, oldest, inner, block.keys, mode)
    if p.weighs_future:
        ceiling = tl.full(rows.shape, float("-inf"), tl.float32)
        if near < span.end:
            ceiling = _ceiling(p, q, near, block, mode)
    if block.tma:
        running = _attend_streams(p, running, q, streams, inner, whole, block.keys, mode)
    else:
        for start in range(inner, whole, block.keys):
            keys = widen(start + tl.arange(0, block.keys), mode)
            running = _attend_block(p, running, q, keys, False)
    if length_of(p.future.code) > 0:  # Its scores are scaled, so from here on all are.
        running = (running[0] * p.scale, running[1], running[2], running[3])
    if p.edge > 0:
        running = _attend_edge(p, running, q, whole, near, p.edge, mode)
    if p.weighs_future:
        # The keys that remain are skipped only if all their weights would be 0.
        last = near
        if near < span.end:
            has_weight = (ceiling - running[0] >= -WEIGHTLESS) | (ceiling == float("inf"))
            last = tl.where(any_of(row_mask & has_weight), span.end, near)
        running = _attend_edge(p, running, q, near, last, FEW_KEYS, mode)
    release_successor(mode)

    output = weighted_means(p, running, matrix, span, row_mask, mode)
    cols = tl.arange(0, padded_size(p.value_size))[None, :]
    finish(epilogue, output, matrix * p.queries + rows, cols, row_mask, cols < p.value_size)
